import gzip
import shutil
import struct
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather

from jaxdigits.data import load_data
from jaxdigits.data.readers import registry
from jaxdigits.data.tabular import Table
from jaxdigits.errors import UserError

IMAGES = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
LABELS = np.array([7, 2], np.uint8)
IDX = struct.pack(">4I", 0x803, 2, 3, 4) + IMAGES.tobytes()
HUGE_IDX = struct.pack(">4I", 0x803, *[2**32 - 1] * 3)


@pytest.mark.parametrize(("code", "dtype"), [(0x08, "u1"), (0x09, "i1"), (0x0B, ">i2"), (0x0C, ">i4"), (0x0E, ">f8")])
def test_read_idx_supports_all_dtypes_with_sibling_labels(tmp_path, write_idx, code, dtype):
    write_idx(tmp_path / "y_mine-idx1-ubyte.gz", LABELS.astype(dtype), code)
    write_idx(tmp_path / "y_other-idx1-ubyte", LABELS + 1)
    split = load_data(write_idx(tmp_path / "X_mine-idx3-ubyte", IMAGES.astype(dtype), code)).splits["all"]
    assert (split.x[..., 0].tolist(), split.y.tolist()) == (IMAGES.tolist(), [7, 2])


def test_read_idx_transposes_emnist_with_warning(tmp_path, write_idx, caplog):
    path = write_idx(tmp_path / "emnist-digits-test-images-idx3-ubyte", IMAGES.swapaxes(1, 2))
    np.testing.assert_array_equal(load_data(path).splits["all"].x[..., 0], IMAGES)
    assert "transposed" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a-ubyte", IDX[:-1], "truncated"),
        ("a-ubyte", IDX + b"\0", "2x3x4"),
        ("a-ubyte", IDX[:6], "truncated"),
        ("a-ubyte", b"<html>", "not an IDX"),
        ("a-ubyte", HUGE_IDX, "does not contain"),
        ("a-ubyte.gz", gzip.compress(HUGE_IDX), "does not contain"),
        ("a-ubyte.gz", gzip.compress(IDX)[:-12], "truncated"),
        ("a-ubyte.gz", gzip.compress(IDX + bytes(99)), "2x3x4"),
        ("a-ubyte.gz", IDX, "corrupt"),
        ("labels-ubyte", IDX, "label file"),
        ("a.npy", b"\x93NUMPY", "corrupt"),
        ("a.npz", b"PK", "corrupt"),
        ("a.zip", b"PK", "corrupt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_data_reports_corrupt_file(load_text, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_text(content, name)


def test_load_data_reads_compressed_csv(tmp_path, load_text):
    assert load_text(gzip.compress(b"a,y\n1,2\n"), "t.csv.gz").x.tolist() == [[1]]
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        archive.writestr("t.csv", "a,y\n3,4\n")
        archive.writestr("__MACOSX/._t.csv", "junk")
    assert load_data(tmp_path / "download.zip").splits["all"].x.tolist() == [[3]]


def test_load_data_extracts_zipped_npz(tmp_path):
    np.savez(tmp_path / "a.npz", x=IMAGES, y=LABELS)
    with zipfile.ZipFile(tmp_path / "a.npz.zip", "w") as archive:
        archive.write(tmp_path / "a.npz", "a.npz")
    assert load_data(tmp_path / "a.npz.zip").splits["all"].y.tolist() == [7, 2]


def test_new_format_needs_only_reader_and_registry_entry(tmp_path, write_image):
    def read_feather(path):
        return Table.from_arrow(feather.read_table(path), str(path))

    registry.FORMATS.append(registry.TableFormat(".feather", r"\.feather$", read_feather))
    try:
        for name, label in (("train", 1), ("test", 2)):
            feather.write_feather(pa.table({"a": [0.5], "label": [label]}), tmp_path / f"{name}.feather")
        archive = shutil.make_archive(tmp_path.with_name("both"), "zip", tmp_path)
        assert load_data(tmp_path / "test.feather").splits["all"].x.tolist() == [[0.5]]
        for source in (tmp_path, archive):
            assert [split.y.tolist() for split in load_data(source).splits.values()] == [[1], [2]]
        write_image(tmp_path / "pets" / "train" / "a.png")
        feather.write_feather(pa.table({"id": ["a"], "label": ["pug"]}), tmp_path / "pets" / "labels.feather")
        assert load_data(tmp_path / "pets").splits["all"].y.tolist() == ["pug"]
        (tmp_path / "empty").mkdir()
        with pytest.raises(UserError, match=r"\.feather"):
            load_data(tmp_path / "empty")
    finally:
        registry.FORMATS.pop()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("t10k-images.idx3-ubyte.GZ", "IDX"), ("idx_7.PNG", "images"), ("a.idx.npy", ".npy"), ("idxs.md", None)],
)
def test_find_format_uses_last_matching_pattern(name, expected):
    actual = registry.find_format(name)
    assert (actual and actual.name[: len(expected)]) == expected


@pytest.mark.parametrize(
    ("arrays", "keys", "labels"),
    [
        ({"x": IMAGES, "y": LABELS}, None, {"all": [7, 2]}),
        ({"arr_0": IMAGES}, None, {"all": None}),
        ({"a": IMAGES, "b": LABELS}, ("a", "b"), {"all": [7, 2]}),
        ({"x_test": IMAGES, "X_train": IMAGES, "y_train": ["u", "v"]}, None, {"train": ["u", "v"], "test": None}),
    ],
)
def test_read_npz_selects_arrays_by_name(tmp_path, arrays, keys, labels):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    splits = load_data(tmp_path / "a.npz", keys=keys).splits
    assert {name: None if split.y is None else split.y.tolist() for name, split in splits.items()} == labels


def test_read_npz_rejects_unknown_array_names(tmp_path):
    np.savez(tmp_path / "a.npz", IMAGES, LABELS)
    with pytest.raises(UserError, match=r"'arr_0', 'arr_1'.*keys="):
        load_data(tmp_path / "a.npz")
    with pytest.raises(UserError, match="Choose from: arr_0, arr_1"):
        load_data(tmp_path / "a.npz", keys=("arr_0", "y"))


def test_numpy_readers_reject_pickles(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}]), y=[0])
    np.save(tmp_path / "a.npy", np.array([{}]))
    for name in ("a.npz", "a.npy"):
        with pytest.raises(UserError, match="pickled"):
            load_data(tmp_path / name)
