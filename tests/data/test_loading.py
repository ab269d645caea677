import sys
from types import SimpleNamespace

import numpy as np
import pytest

from jaxdigits.data import load_data
from jaxdigits.errors import UserError
from jaxdigits.preprocessing.input_spec import prepare_training_inputs


@pytest.mark.parametrize("step", [1, -1])
def test_load_data_preserves_order_of_image_paths(tmp_path, write_image, step):
    level_by_path = {str(write_image(tmp_path / f"{level}.png", level)): level for level in (5, 1, 30, 2, 7, 6, 4)}
    paths = list(level_by_path)[::step]
    split = load_data(paths).splits["all"]
    assert split.ids.tolist() == paths
    assert prepare_training_inputs(split, image_size=None)[0][:, 0, 0, 0].tolist() == [
        level_by_path[path] for path in paths
    ]


def test_load_data_concatenates_tables_by_column_name(tmp_path):
    (tmp_path / "a.csv").write_text("id,u,v,extra\nfirst,1,2,0\n")
    (tmp_path / "b.csv").write_text("V,U\n4,3\n")
    split = load_data([tmp_path / "a.csv", tmp_path / "b.csv"]).splits["all"]
    assert (split.columns, split.x.tolist()) == (("u", "v"), [[1, 2], [3, 4]])
    assert split.ids.tolist() == ["first", f"{tmp_path / 'b.csv'}:1"]


def test_load_data_rescales_concatenated_images_to_first_range(tmp_path, digits):
    np.save(tmp_path / "a.npy", digits[0][:6])
    np.save(tmp_path / "b.npy", digits[0][6:] / 255)
    x = load_data([tmp_path / "a.npy", tmp_path / "b.npy"]).splits["all"].x
    np.testing.assert_array_equal(x[..., 0], digits[0])


def test_load_data_rejects_incompatible_sources(tmp_path, write_image):
    np.save(tmp_path / "a.npy", np.zeros((1, 3)))
    np.save(tmp_path / "b.npy", np.zeros((1, 4)))
    with pytest.raises(UserError, match="3 features"):
        load_data([tmp_path / "a.npy", tmp_path / "b.npy"])
    with pytest.raises(UserError, match="one kind at a time"):
        load_data([tmp_path / "a.npy", write_image(tmp_path / "c.png")])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("trian.csv", "Did you mean 'train.csv'"),
        ("fashion_mnist", "Did you mean 'fashion-mnist'"),
        ("", "No such file"),
        ("x" * 5000, "No such file"),
        ("book.xlsx", "Save a spreadsheet as CSV"),
        ("empty", "Found no data"),
    ],
    ids=lambda value: value[:20],
)
def test_load_data_suggests_fix_for_invalid_source(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.csv").touch()
    (tmp_path / "book.xlsx").touch()
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        load_data(source)


def test_dataset_origin_reloads_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("named.npz", a=np.eye(3), b=[0, 1, 2])
    origin = load_data("named.npz", keys=["a", "b"]).origin
    monkeypatch.chdir("..")
    assert load_data(**origin).splits["all"].y.tolist() == [0, 1, 2]
    assert load_data(np.eye(3)).origin["source"] is None


@pytest.mark.parametrize(("version", "hint"), [((3, 14), "pip install tensorflow-datasets"), ((3, 15), "Python 3.14")])
def test_load_data_reports_missing_tfds_only_for_tfds_sources(monkeypatch, version, hint):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    monkeypatch.setattr("jaxdigits.data.readers.tfds.sys", SimpleNamespace(version_info=version))
    assert len(load_data("mnist-sample").splits["test"]) == 2000
    with pytest.raises(UserError, match=f"^A tfds: source needs tensorflow-datasets.*{hint}"):
        load_data("tfds:mnist")
