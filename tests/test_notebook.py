from pathlib import Path

import nbclient
import nbformat
import pandas as pd

import jaxdigits as jd

NOTEBOOK = Path(__file__).parents[1] / "experiments" / "colab.ipynb"


def test_notebook_stores_no_outputs():
    notebook = nbformat.read(NOTEBOOK, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_notebook_writes_accurate_submission(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    notebook = nbformat.read(NOTEBOOK, 4)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    defaults = {}
    exec(settings.source, defaults)
    assert defaults["RECIPE"] in jd.RECIPES
    settings.source += '\nDATA, RECIPE, PLATFORM = "mnist-sample", "mnist-linear", "cpu"'
    nbclient.execute(notebook, cwd=tmp_path, timeout=180)

    submission = pd.read_csv(tmp_path / "submission.csv")
    assert list(submission) == ["ImageId", "Label"]
    assert (submission["Label"] == jd.load_data("mnist-sample").splits["test"].y).mean() > 0.8
