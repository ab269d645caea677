import io
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from PIL import Image

from jaxdigits import plots
from jaxdigits.models.summary_table import LayerRow, Summary
from tests.support.evaluations import build_evaluation

NAME = r"$\oops{$"  # Matplotlib raises if it parses this as mathtext
IMAGES = np.ones((2, 4, 4, 1))
MISCLASSIFIED = build_evaluation(np.eye(2), [1, 0], (NAME, "_b"))


@pytest.mark.parametrize(
    ("plot", "arguments"),
    [
        (plots.samples, [IMAGES, [NAME, "b"]]),
        (plots.class_counts, [{NAME: {NAME: 1}}]),
        (plots.confusion, [MISCLASSIFIED]),
        (plots.mistakes, [IMAGES, MISCLASSIFIED]),
        (plots.activations, [{NAME: IMAGES[0]}]),
        (plots.network, [Summary("net", (LayerRow(NAME, (2,), 0, 0),))]),
        (plots.decision_boundary, [np.exp, np.eye(2), np.array([0, 1]), (NAME, "_b")]),
    ],
)
def test_plots_escape_mathtext_in_names(plot, arguments):
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot(*arguments).savefig(svg, format="svg")
    assert NAME in svg.getvalue()


def test_figure_displays_as_png_in_notebook():
    bundle, metadata = DisplayFormatter().format(plots.samples(IMAGES))
    image = Image.open(io.BytesIO(bundle["image/png"]))
    assert image.width == 2 * metadata["image/png"]["width"]


def test_plots_do_not_import_pyplot_or_change_rcparams():
    script = """
import io, sys, matplotlib
before = matplotlib.rcParams.copy()
from jaxdigits import plots
plots.class_counts({"train": {0: 1}}).savefig(io.BytesIO())
assert dict.__eq__(before, matplotlib.rcParams) and "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
