import base64
import io
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from jaxdigits import Recipe, plots
from jaxdigits.models.summary_table import LayerRow, Summary
from jaxdigits.reporting.html import render_page
from tests.support.evaluations import build_evaluation


class Page(HTMLParser):
    """A parsed report page, with `name` in every field that can contain user text."""

    def __init__(self, name="name", seen=(False, False, False), evaluation=None, figures=None):
        super().__init__()
        self.elements, self.text = [], ""
        evaluation = evaluation or build_evaluation(np.eye(2)[[0, 1, 1]], [0, 1, 0], (name, "b"), split=name, seen=seen)
        run = SimpleNamespace(recipe=Recipe(name), test=evaluation, validation=None, format_overview={name: name}.copy)
        summary = Summary(name, (LayerRow(name, (2,), 1234, 0),))
        self.feed(render_page(run, summary, figures or {name: Figure((1, 1))}))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def images(self):
        return [attributes for tag, attributes in self.elements if tag == "img"]


def test_render_page_starts_with_primary_metric():
    text = Page().text
    assert text.index("66.67% accuracy") < text.index("Precision") < text.index("1,234") < text.index("Recipe")
    assert "Warning" not in text


def test_render_page_warns_about_training_examples():
    assert "Warning. Seen in training: 1 row. On the others, accuracy is 50.00%" in Page(seen=[1, 0, 0]).text


def test_render_page_omits_class_table_for_regression():
    evaluation = build_evaluation([1, 5], [2, 2], None)
    text = Page(evaluation=evaluation).text
    assert "2 MAE" in text
    assert "RMSE2.236" in text
    assert "By class" not in text


def test_render_page_has_no_external_resources():
    page = Page(figures={"Samples": plots.samples(np.ones((1, 2, 2)))})
    assert not [tag for tag, attributes in page.elements if tag == "script" or "href" in attributes]
    [image] = page.images
    assert image["alt"] == "A grid of example images"
    assert Image.open(io.BytesIO(base64.b64decode(image["src"].removeprefix("data:image/png;base64,")))).format == "PNG"


def test_render_page_escapes_user_text():
    name = '"><script>alert(1)</script>{{ 7 * 7 }}'
    page = Page(name)
    assert [tag for tag, _ in page.elements] == [tag for tag, _ in Page().elements]
    assert name in page.text
    assert page.images[0]["alt"] == name
