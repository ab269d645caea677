"""Rendering of the report as one HTML page, without scripts or external resources."""

import base64
import json
from importlib.resources import files

import jinja2
from matplotlib.figure import Figure

from jaxdigits.models.summary_table import Summary
from jaxdigits.plots.style import get_display_width, render_png
from jaxdigits.runs.run import Run
from jaxdigits.studies.study import Study
from jaxdigits.utils.formatting import format_count

_TEMPLATE = (files(__package__) / "report.html").read_text(encoding="utf-8")
# `report` replaces only a file that starts with this text, so it must be the same in every release.
PAGE_PREFIX = _TEMPLATE.partition("<title>")[0]


def render_page(run: Run | Study, summary: Summary, figures: dict[str, Figure]) -> str:
    """Render the page. The keys of `figures` are their headings, and a figure's label is its alt text."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(format_count=format_count, data_url=_encode_data_url, display_width=get_display_width)
    evaluations = {each.split: each for each in (run.test, run.validation) if each}
    recipe = "\n".join(f"{key}: {json.dumps(value)}" for key, value in run.recipe.to_dict().items())
    template = environment.from_string(_TEMPLATE)
    return template.render(run=run, evaluations=evaluations, summary=summary, figures=figures, recipe=recipe)


def _encode_data_url(figure: Figure) -> str:
    return f"data:image/png;base64,{base64.b64encode(render_png(figure)).decode()}"
