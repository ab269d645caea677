"""Fixtures that write and load small data files."""

import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from jaxdigits.data import load_data


@pytest.fixture(scope="session")
def digits():
    """Twelve real digits, (12, 28, 28), and their labels."""
    split = load_data("mnist-sample").splits["test"]
    return split.x[:12, :, :, 0], split.y[:12]


@pytest.fixture
def write_idx():
    def write(path, values, type_code=0x08):
        content = struct.pack(f">HBB{values.ndim}I", 0, type_code, values.ndim, *values.shape) + values.tobytes()
        path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)
        return path

    return write


@pytest.fixture
def write_image():
    def write(path, pixels=0, **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((4, 4), pixels, np.uint8) if np.isscalar(pixels) else pixels).save(path, **options)
        return path

    return write


@pytest.fixture
def load_text(tmp_path):
    """Return a function that writes text or bytes to a file unchanged, and loads its only split."""

    def load(text, name="table.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_data(tmp_path / name, **options).splits["all"]

    return load
