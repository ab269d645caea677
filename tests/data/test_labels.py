import json

import numpy as np
import pytest

from jaxdigits.data import Dataset, encode_labels, find_classes
from jaxdigits.errors import UserError


@pytest.mark.parametrize(
    ("y", "names", "codes"),
    [
        (np.array([9, 3, 3], np.uint8), (3, 9), [1, 0, 0]),
        ([7.0, 2.0], (2, 7), [1, 0]),
        (["10", "2", "7.0"], (2, 7, 10), [2, 0, 1]),
        ([1, -1], (-1, 1), [1, 0]),
        (["+1", "-1"], (-1, 1), [1, 0]),
        ([True, False], (0, 1), [1, 0]),
        (["dog", "cat", " dog"], ("cat", "dog"), [1, 0, 1]),
        (["007", "7", "x"], ("007", "7", "x"), [0, 1, 2]),
        (["caf\u00e9 noir", "cafe\u0301\u00a0noir"], ("caf\u00e9 noir",), [0, 0]),
        (np.eye(3)[[2, 0]], (0, 2), [1, 0]),
        ([[4], [2]], (2, 4), [1, 0]),
    ],
)
def test_encode_labels_returns_indices_of_sorted_classes(y, names, codes):
    y = Dataset(np.zeros(len(y)), y).splits["all"].y
    assert json.dumps(find_classes(y)) == json.dumps(names)
    encoded = encode_labels(y, names, "data")
    assert (encoded.tolist(), encoded.dtype) == (codes, np.int32)


def test_encode_labels_matches_names_across_formats():
    assert encode_labels(np.array(["7", "03"]), (3, 7), "data").tolist() == [1, 0]
    assert encode_labels(np.array([7]), ("3", "7", "blank"), "data").tolist() == [1]
    assert encode_labels(np.array(["TRUE", "FALSE"]), (0, 1), "data").tolist() == [1, 0]


@pytest.mark.parametrize("label", [4, -1])
def test_encode_labels_reports_unknown_label_with_class_range(label):
    with pytest.raises(UserError, match=rf"label {label} in row 2 of held.csv .*\(0 to 3\)"):
        encode_labels(np.array([0, label]), (0, 1, 2, 3), "held.csv")


@pytest.mark.parametrize("y", [[1.0, 2.5], [[0.2, 0.8], [1, 0]]])
def test_find_classes_suggests_regression_for_continuous_targets(y):
    with pytest.raises(UserError, match='task="regression"'):
        find_classes(np.array(y))


def test_find_classes_warns_about_similar_labels(caplog):
    assert find_classes(np.array(["cat", "Cat", "dog"])) == ("Cat", "cat", "dog")
    assert "'Cat', 'cat'." in caplog.text
