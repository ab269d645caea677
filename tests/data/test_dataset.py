import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from jaxdigits.data import Dataset, load_data
from jaxdigits.errors import UserError

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("x", "shape", "dtype"),
    [
        (np.arange(5), (5, 1), np.float32),
        ([[1, 2], [3, 4]], (2, 2), np.float32),
        (RNG.integers(0, 256, (3, 6, 5)), (3, 6, 5, 1), np.uint8),
        (RNG.integers(0, 256, (3, 784)).astype(float), (3, 28, 28, 1), np.uint8),
        (RNG.integers(0, 17, (3, 64)), (3, 8, 8, 1), np.uint8),
        (RNG.normal(size=(3, 784)), (3, 28, 28, 1), np.float32),
        (RNG.normal(size=(3, 1024)), (3, 1024), np.float32),
        (RNG.integers(0, 256, (3, 16)), (3, 16), np.float32),
        (RNG.integers(0, 256, (2, 5, 5, 3)) + 256, (2, 5, 5, 3), np.float32),
    ],
)
def test_dataset_converts_arrays_to_canonical_layout(x, shape, dtype):
    split = Dataset(x).splits["all"]
    assert (split.x.shape, split.x.dtype) == (shape, dtype)
    np.testing.assert_allclose(split.x.ravel(), np.ravel(x), rtol=1e-6)


def test_dataset_accepts_jax_arrays():
    import jax.numpy as jnp

    split = Dataset(jnp.full((2, 3), 1.5, jnp.bfloat16), jnp.array([0, 1])).splits["all"]
    assert split.x.tolist() == [[1.5] * 3] * 2
    assert split.y.tolist() == [0, 1]


def test_dataset_keeps_dataframe_column_names():
    split = Dataset(pd.DataFrame({"x": [1, 2], "y": [3, 4]}), pd.Series(["a", "b"], dtype="category")).splits["all"]
    assert (split.columns, split.x.tolist(), split.y.tolist()) == (("x", "y"), [[1, 3], [2, 4]], ["a", "b"])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([[1, 2], [3, np.nan]], None, r"nan at index \[1, 1\]"),
        ([[1e39]], None, "32-bit"),
        ([[1, 2], [3]], None, "same shape"),
        ([["a"]], None, "real numbers"),
        ([], None, "empty"),
        (np.zeros((2, 3, 8, 8)), None, "channels-first"),
        (np.zeros((2,) * 5), None, "has shape"),
        (np.zeros((3, 2)), [0, 1], "3 examples but 2 labels"),
        (np.zeros((2, 2)), [0, np.nan], "row 2"),
        (np.zeros((2, 2)), ["a", None], "row 2"),
    ],
)
def test_dataset_rejects_invalid_arrays(x, y, message):
    with pytest.raises(UserError, match=message):
        Dataset(x, y)


def test_dataset_names_and_orders_splits():
    pair = (np.zeros((2, 3)), np.eye(2))
    data = Dataset(*pair, test=(pair[0], None), validation=pair)
    assert list(data.splits) == ["train", "validation", "test"]
    assert "test=Split(2 examples, 3 features, unlabelled)" in repr(data)
    assert list(Dataset.from_splits({"test": data.splits["test"]}).splits) == ["all"]
    assert load_data(data) is data


def test_from_splits_rejects_unknown_split_name():
    split = Dataset(np.eye(2)).splits["all"]
    with pytest.raises(UserError, match="Did you mean 'validation'"):
        Dataset.from_splits({"train": split, "validate": split})


def test_dataset_rejects_test_split_without_pair():
    with pytest.raises(UserError, match="pair"):
        Dataset(np.eye(2), test=np.eye(2))


@pytest.mark.parametrize("rows", [[1, 2], np.array([False, True, True]), slice(1, None)])
def test_take_keeps_inputs_labels_and_ids_aligned(load_text, rows):
    subset = load_text("id,a,label\nu,1,7\nv,2,8\nw,3,9\n").take(rows)
    assert (subset.ids.tolist(), subset.x.tolist(), subset.y.tolist()) == (["v", "w"], [[2], [3]], [8, 9])
    assert len(subset.take([])) == 0


def test_load_data_avoids_slow_imports_for_sample():
    script = (
        "import sys; from jaxdigits.data import load_data; data = load_data('mnist-sample');"
        "print([len(split) for split in data.splits.values()],"
        "{'pandas', 'pyarrow', 'PIL', 'pooch', 'tensorflow_datasets'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[10000, 2000] set()"


def test_mnist_sample_is_subset_of_mnist(public_data):
    full, sample = load_data(public_data / "mnist"), load_data("mnist-sample")
    for name, split in sample.splits.items():
        label_by_image = dict(zip(map(bytes, full.splits[name].x), full.splits[name].y, strict=True))
        assert [label_by_image[bytes(image)] for image in split.x] == split.y.tolist()
