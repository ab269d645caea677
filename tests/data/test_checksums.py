"""A corrupt cache entry is rebuilt from its source."""

import shutil

import numpy as np
import pytest

from jaxdigits.data import load_data
from jaxdigits.data.images import MIN_CACHED_FILE_COUNT, ImageFiles

CORRUPTIONS = {
    "zeroed": lambda content: content[:128].ljust(len(content), b"\0"),
    "one bit": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
}


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_decode_rebuilds_corrupt_image_cache(tmp_path, write_image, cache_directory, corrupt):
    levels = list(range(1, MIN_CACHED_FILE_COUNT + 1))
    files = ImageFiles(tuple(str(write_image(tmp_path / f"{level}.png", level)) for level in levels))
    files.decode()
    (path,) = cache_directory.rglob("*.npy")
    path.write_bytes(corrupt(path.read_bytes()))
    assert files.decode()[:, -1, -1, 0].tolist() == levels


def test_load_data_extracts_archive_again_only_if_cache_is_corrupt(tmp_path, cache_directory, digits):
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data" / "x.npy", digits[0])
    np.save(tmp_path / "data" / "y.npy", digits[1])
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path, "data")
    load_data(archive)
    (path,) = cache_directory.rglob("x.npy")
    inode = path.stat().st_ino
    load_data(archive)
    assert path.stat().st_ino == inode
    path.write_bytes(CORRUPTIONS["zeroed"](path.read_bytes()))
    np.testing.assert_array_equal(load_data(archive).splits["all"].x[..., 0], digits[0])
