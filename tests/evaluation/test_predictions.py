import csv
import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdigits.errors import UserError
from jaxdigits.evaluation.predictions import Predictions

OUTPUTS = np.array([[0.9, 0.1], [0.3, 0.7]], np.float32)


def format_csv(predictions, **options):
    stream = io.StringIO()
    predictions.to_csv(stream, **options)
    return stream.getvalue()


def test_labels_preserve_class_names():
    assert Predictions(OUTPUTS, (-1, 10), None).labels.tolist() == [-1, 10]
    assert Predictions(OUTPUTS, ("007", "dog"), None).labels.tolist() == ["007", "dog"]


def test_to_csv_numbers_rows_from_one_without_ids():
    assert format_csv(Predictions(OUTPUTS, ("cat", "dog"), None)) == "id,label,confidence\n1,cat,0.9\n2,dog,0.7\n"


def test_to_csv_writes_regression_values():
    predictions = Predictions(np.array([-1.5, 2e6]), None, np.array([7, 3]))
    assert format_csv(predictions) == "id,prediction\n7,-1.5\n3,2000000.0\n"
    with pytest.raises(UserError, match="regression has no probabilities"):
        predictions.to_frame(probabilities=True)


def test_to_csv_round_trips_to_frame(tmp_path):
    predictions = Predictions(OUTPUTS, ("id", "é,\n"), np.array(["b.png", "a.png"]))
    predictions.to_csv(tmp_path / "new" / "out.csv", probabilities=True)
    frame = predictions.to_frame(probabilities=True)
    assert list(frame) == ["id", "label", "confidence", "probability_id", "probability_é,\n"]
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "new" / "out.csv"), frame, check_dtype=False)


@pytest.mark.parametrize(
    ("name", "cell"),
    [("=1+1", "'=1+1"), ("@SUM(A1)", "'@SUM(A1)"), ("-2+3", "'-2+3"), ("\t+x", "'\t+x"), ("-1", "-1"), ("a=b", "a=b")],
)
def test_to_csv_escapes_formulas(name, cell):
    text = format_csv(Predictions(OUTPUTS, (name, "other"), np.array([name, "other"])))
    assert text.splitlines()[1] == f"{cell},{cell},0.9"


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.text("=+-@'\",\n a(", min_size=1))
def test_to_csv_preserves_any_name_without_starting_formula(name):
    _, (_, label, _), _ = csv.reader(io.StringIO(format_csv(Predictions(OUTPUTS, (name, "other"), None))))
    assert label in (name, f"'{name}")
    assert not label.strip().startswith(tuple("=+-@"))


def test_repr_html_is_escaped_and_truncated():
    html = Predictions(np.tile(OUTPUTS, (50, 1)), ("<b>", "dog"), None)._repr_html_()
    assert html.count("&lt;b&gt;") == 5
    assert "of 100 predictions" in html


def test_predictions_reject_ids_of_wrong_length():
    with pytest.raises(UserError, match=r"ids has shape \(3,\), expected \(2,\)"):
        Predictions(OUTPUTS, (0, 1), np.arange(3))


def test_replace_renames_classes():
    assert replace(Predictions(OUTPUTS, ("cat", "dog")), classes=(0, 1)).labels.tolist() == [0, 1]
