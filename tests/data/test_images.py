import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from jaxdigits.data import ImageFiles, load_data
from jaxdigits.data.images import MIN_CACHED_FILE_COUNT
from jaxdigits.errors import UserError
from jaxdigits.preprocessing.input_spec import InputSpec, prepare_inputs, prepare_training_inputs

NOISE = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)


def decode(source, image_size=None, **options):
    return prepare_training_inputs(load_data(source).splits["all"], image_size=image_size, **options)[0]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
def test_decode_applies_exif_rotation(tmp_path, write_image, suffix):
    stored = np.array([[255, 255, 0, 0]] * 2, np.uint8)  # 4 wide and 2 high, white on the left
    exif = Image.Exif()
    exif[0x0112] = 6
    path = write_image(tmp_path / f"a.{suffix}", stored, exif=exif)
    for x in (decode(path), prepare_inputs(load_data(path).splits["all"], InputSpec((4, 2, 1)))):
        np.testing.assert_array_equal(x[0, :, :, 0] > 127, np.rot90(stored, -1) > 127)


def test_decode_applies_all_exif_orientations(public_data):
    x = decode(public_data / "wild" / "exif_orientation", (24, 36)).astype(float)
    assert np.abs(x - x[0]).mean(axis=(1, 2, 3)).max() < 3 < np.abs(x[0] - x[0, :, ::-1]).mean()


def test_decode_supports_all_png_variants(public_data):
    suite = public_data / "wild" / "pngsuite"
    assert decode(suite, (8, 8)).shape == (161, 8, 8, 3)
    progressive, interlaced = decode([suite / "basn6a08.png", suite / "basi6a08.png"])
    np.testing.assert_array_equal(progressive, interlaced)
    reference = np.asarray(Image.open(suite / "basn0g16.png")) / 257
    np.testing.assert_allclose(decode(suite / "basn0g16.png")[0, :, :, 0], reference, atol=0.5)


@pytest.mark.parametrize(
    ("name", "pixels", "expected"),
    [
        ("a.png", np.array([[0, 257 * 100, 65535]], np.uint16), [0, 100, 255]),
        ("a.tiff", np.array([[0, 0.2, 1]], np.float32), [0, 51, 255]),
        ("a.png", np.array([[True, False]]), [255, 0]),
        ("a.png", np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8), [255, 0]),
        ("a.bmp", np.array([[[9, 9, 9], [80, 80, 80]]], np.uint8), [9, 80]),
    ],
)
def test_decode_converts_modes_to_8_bit_grayscale(tmp_path, write_image, name, pixels, expected):
    assert decode(write_image(tmp_path / name, pixels)).ravel().tolist() == expected


def test_decode_infers_or_converts_channel_count(tmp_path, write_image):
    write_image(tmp_path / "a.png", NOISE[..., 0])
    write_image(tmp_path / "b.png", NOISE)
    np.testing.assert_array_equal(decode(tmp_path), [NOISE[..., [0, 0, 0]], NOISE])
    gray = prepare_inputs(load_data(tmp_path).splits["all"], InputSpec((40, 60, 1)))
    np.testing.assert_allclose(gray[1, :, :, 0], NOISE @ [0.299, 0.587, 0.114], atol=0.51)


def test_decode_crops_or_stretches_by_resize_mode(tmp_path, write_image):
    path = write_image(tmp_path / "a.png", np.pad(np.full((20, 40), 200, np.uint8), ((0, 0), (20, 20))))
    assert (decode(path, (4, 4), resize="crop") == 200).all()
    assert decode(path, (2, 8))[0, 0, [0, 3, 4, 7], 0].tolist() == [0, 200, 200, 0]


def test_reduced_jpeg_decoding_approximates_full_decoding(public_data):
    paths = sorted((public_data / "cats_and_dogs" / "validation" / "cats").iterdir())[:20]
    full = [np.asarray(Image.open(path).resize((150, 150), Image.Resampling.BILINEAR)) for path in paths]
    assert np.abs(decode(paths, (150, 150)).astype(float) - full).mean() < 1.5


def test_decode_rejects_mixed_sizes_without_image_size(tmp_path, write_image):
    write_image(tmp_path / "a.png", NOISE)
    write_image(tmp_path / "b.png")
    with pytest.raises(UserError, match=r"a.png is 40x60 and .*b.png is 4x4.*image_size"):
        decode(tmp_path)


def test_decode_reports_all_corrupt_files_without_caching(tmp_path, write_image, cache_directory):
    for number in range(MIN_CACHED_FILE_COUNT):
        valid_path = write_image(tmp_path / f"{number}.jpg", NOISE)
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "cut.jpg").write_bytes(valid_path.read_bytes()[:-500])
    with pytest.raises(UserError, match=r"(?s)2 of 66 .*cut.jpg.*empty.jpg"):
        decode(tmp_path, (8, 8))
    assert not list(cache_directory.rglob("*.npy"))


def test_decode_rejects_decompression_bomb_from_header(tmp_path, write_image):
    png = write_image(tmp_path / "huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 40_000, 40_000) + png[24:29]
    (tmp_path / "huge.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(UserError, match=r"huge.png.*exceeds limit"):
        decode(tmp_path, (8, 8))


def test_decode_reuses_cache_until_files_change(tmp_path, write_image, cache_directory, monkeypatch):
    levels = list(range(MIN_CACHED_FILE_COUNT))
    for level in levels:
        write_image(tmp_path / f"{level}.png", level)
    assert decode(tmp_path)[:, 0, 0, 0].tolist() == levels
    with monkeypatch.context() as patch:
        patch.delattr(ImageFiles, "map")
        assert isinstance(decode(tmp_path), np.memmap)

    (cached,) = cache_directory.rglob("*.npy")
    cached.write_bytes(cached.read_bytes()[:-1])
    assert decode(tmp_path)[:, 0, 0, 0].tolist() == levels
    assert decode(tmp_path, (2, 2)).shape[1:] == (2, 2, 1)
    write_image(tmp_path / "0.png", 99)
    assert decode(tmp_path)[0, 0, 0, 0] == 99
