import tracemalloc

import numpy as np
import pytest

from jaxdigits.data import inspect_data, load_data
from jaxdigits.data.chunking import MEMMAP_THRESHOLD_BYTES
from jaxdigits.preprocessing.input_spec import prepare_inputs, prepare_training_inputs


@pytest.mark.parametrize("name", ["big-idx3-ubyte", "big.npy"])
def test_large_files_stay_memory_mapped(tmp_path, write_idx, name):
    x = np.zeros((MEMMAP_THRESHOLD_BYTES // 4096 + 1, 64, 64), np.uint8)
    x[-1, 0, 1] = 255
    np.save(tmp_path / name, x) if name.endswith(".npy") else write_idx(tmp_path / name, x)

    tracemalloc.start()
    data = load_data(tmp_path / name)
    split = data.splits["all"]
    inputs, spec = prepare_training_inputs(split, image_size=None)
    results = [inputs, prepare_inputs(split, spec), split.take(np.arange(len(x))[::-1]).x[::-1]]
    duplicates = inspect_data(data)["splits"]["all"]["duplicates"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < x.nbytes / 4
    assert all(isinstance(result, np.memmap) and result[-1, 0, 1, 0] == 255 for result in results)
    assert (spec.high, duplicates) == (255, len(x) - 2)


def test_convert_array_writes_memory_mapped_result(tmp_path, monkeypatch):
    for module in ("chunking", "readers.numpy_arrays"):
        monkeypatch.setattr(f"jaxdigits.data.{module}.MEMMAP_THRESHOLD_BYTES", 100)
    monkeypatch.setattr("jaxdigits.data.chunking.CHUNK_ELEMENTS", 20)
    x = np.random.default_rng(0).normal(size=(50, 3))
    np.save(tmp_path / "x.npy", np.asfortranarray(x))
    loaded = load_data(tmp_path / "x.npy").splits["all"].x
    assert isinstance(loaded, np.memmap)
    np.testing.assert_array_equal(loaded, x.astype(np.float32))
