import json

import numpy as np

from jaxdigits.data import Dataset, inspect_data, load_data


def test_inspect_data_counts_duplicates_and_overlap():
    report = inspect_data(Dataset([1, 1, 1, 2], list("aabb"), test=([2, 2, 3], None)))
    assert json.loads(json.dumps(report)) == report
    assert [(s["duplicates"], s["classes"]) for s in report["splits"].values()] == [(2, {"a": 2, "b": 2}), (1, {})]
    assert report["overlap"] == {"train/test": 2}


def test_inspect_data_reports_no_classes_for_regression():
    for y in (np.linspace(0, 1, 300), np.arange(300), np.ones((300, 2))):
        assert inspect_data(Dataset(np.arange(300), y))["splits"]["all"]["classes"] == {}


def test_inspect_data_reports_no_shape_for_mixed_image_sizes(tmp_path, write_image):
    for name, height in (("a", 3), ("b", 5), ("c", 5)):
        write_image(tmp_path / f"{name}.png", np.zeros((height, 4), np.uint8))
    info = inspect_data(load_data(tmp_path))["splits"]["all"]
    assert (info["shape"], info["duplicates"]) == (None, 1)
