import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxdigits.data import encode_labels, find_classes, load_data
from jaxdigits.errors import UserError


@pytest.fixture
def make_directory(tmp_path, write_image):
    """Return a function that creates a directory from space-separated image paths and `texts`, a dict of files."""

    def make(images="", texts=None):
        root = tmp_path / "data"
        for name in images.split():
            write_image(root / name)
        for name, text in (texts or {}).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return root

    return make


def get_labels(data):
    return {name: None if split.y is None else split.y.tolist() for name, split in data.splits.items()}


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("cat/a.png dog/b.PNG dog/more/c.jpg", {"all": ["cat", "dog", "dog"]}),
        ("10/a.png 7/a.png", {"all": [7, 10]}),
        ("bus/a.png train/a.png", {"all": ["bus", "train"]}),
        ("a.png b.png", {"all": None}),
        ("cat.0.jpg dog.0.jpg", {"all": ["cat", "dog"]}),
        ("cat/a.png dog/a.png .ipynb_checkpoints/a.png cat/._a.png", {"all": ["cat", "dog"]}),
        ("Train/a/1.png val/a/1.png test/1.png", {"train": ["a"], "validation": ["a"], "test": None}),
        ("zip/seg_train/seg_train/a/1.png zip/seg_test/unknown/1.png", {"train": ["a"], "test": None}),
        ("test/a/1.png test/b/1.png", {"all": ["a", "b"]}),
    ],
)
def test_image_directory_layout_determines_splits_and_labels(make_directory, images, labels):
    assert get_labels(load_data(make_directory(images))) == labels


@pytest.mark.parametrize("extra_files", [{}, {"validation/b/.keep": ""}])
def test_class_missing_from_validation_keeps_class_indices(make_directory, extra_files):
    data = load_data(make_directory("train/a/1.png train/b/1.png train/c/1.png validation/c/1.png", extra_files))
    classes = find_classes(data.splits["train"].y)
    assert encode_labels(data.splits["validation"].y, classes, "validation").tolist() == [2]


def test_read_images_sorts_naturally_and_reports_skipped_files(make_directory, caplog):
    split = load_data(make_directory("10.png 2.png 1.png", {"phone.heic": ""})).splits["all"]
    assert [Path(path).name for path in split.ids] == ["1.png", "2.png", "10.png"]
    assert "Skipped 1 files" in caplog.text


def test_read_images_ignores_symlink_cycle(make_directory):
    root = make_directory("a/1.png b/1.png")
    (root / "a" / "loop").symlink_to(root / "a")
    assert get_labels(load_data(root)) == {"all": ["a", "b"]}


@pytest.mark.parametrize("zipped", [False, True])
def test_load_data_reads_kaggle_layout(make_directory, zipped):
    files = {"train.csv": "id,a,price\n1,2,3\n", "test.csv": "id,a\n9,4\n", "sampleSubmission.csv": "id,price\n9,0\n"}
    root = make_directory("plot.png", {**files, "Dig-MNIST.csv": "a\n1\n"})
    data = load_data(shutil.make_archive(root, "zip", root) if zipped else root, target="price")
    assert get_labels(data) == {"train": [3], "test": None}
    assert data.splits["test"].ids.tolist() == ["9"]
    assert data.sample_submission.read_text() == files["sampleSubmission.csv"]


def test_label_table_labels_sibling_images(make_directory):
    root = make_directory("train/a.png train/b.png test/c.png", {"labels.csv": "id,breed\nb,pug\na.png,collie\n"})
    assert get_labels(load_data(root)) == {"train": ["collie", "pug"], "test": None}
    with pytest.raises(UserError, match=r"does not list .*z.png"):
        load_data(make_directory("train/z.png"))


def test_label_table_allows_extra_columns_in_any_order(make_directory, caplog):
    root = make_directory("train/a.png train/b.png", {"labels.csv": "breed,age,file\npug,3,train\\b.png\ncollie,3,a\n"})
    assert get_labels(load_data(root, target="breed")) == {"all": ["collie", "pug"]}
    assert get_labels(load_data(root)) == {"all": None}
    assert "Set `target` (--target) to one of: 'breed', 'age'" in caplog.text


def test_idx_directory_ignores_compressed_copies(tmp_path, write_idx):
    for name, label in (("train", 1), ("t10k", 2)):
        for suffix in ("", ".gz"):
            write_idx(tmp_path / f"{name}-images.idx3-ubyte{suffix}", np.zeros((1, 2, 2), np.uint8))
            write_idx(tmp_path / f"{name}-labels.idx1-ubyte{suffix}", np.array([label], np.uint8))
    assert get_labels(load_data(tmp_path)) == {"train": [1], "test": [2]}


def test_single_split_is_named_all(public_data):
    split = load_data(public_data / "kannada_mnist").splits["all"]
    assert np.bincount(split.y).tolist() == [1000] * 10


@pytest.mark.parametrize(
    ("images", "texts", "message"),
    [
        ("", {"a.csv": "", "b.csv": ""}, "several data files: 'a.csv', 'b.csv'"),
        ("", {"train_1.csv": "", "train_2.csv": ""}, "several candidates for the train split"),
        ("cat/a.png dog/a.png stray.png", {}, "top-level images"),
    ],
)
def test_load_data_rejects_ambiguous_directory(make_directory, images, texts, message):
    with pytest.raises(UserError, match=message):
        load_data(make_directory(images, texts))
