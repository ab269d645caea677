"""Image decoding and resizing. Files are decoded lazily, in parallel and with EXIF orientation, then cached."""

import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import xxhash

from jaxdigits.data.checksums import get_checksum_path, has_valid_checksum, write_checksum
from jaxdigits.data.chunking import concatenate_chunks, save_rows
from jaxdigits.errors import UserError
from jaxdigits.utils.filesystem import PathLike, get_cache_directory
from jaxdigits.utils.resource_limits import require_disk_space, require_memory

if TYPE_CHECKING:
    from PIL.Image import Image

ResizeMode = Literal["squash", "crop"]
Size = tuple[int, int]  # height, width

IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".pbm", ".pgm", ".ppm"}
)
MIN_CACHED_FILE_COUNT = 64  # fewer files decode too quickly to benefit from the cache
CACHE_EXPIRY_DAYS = 30
_CACHE_VERSION = 1  # increment when the decoded pixels change
_MAX_FILES_PER_TASK = 16
_EXIF_ORIENTATION_TAG = 0x0112
_MEMORY_HINT = "Set a smaller `image_size` in the recipe."


@dataclass(frozen=True, repr=False)
class ImageFiles:
    """N image files, which are decoded once the model's input size is known."""

    paths: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, indices: np.ndarray | slice) -> "ImageFiles":
        return ImageFiles(tuple(np.array(self.paths, object)[indices]))

    def __repr__(self) -> str:
        return f"ImageFiles({len(self):,} files)"

    def decode(
        self, size: Size | None = None, channels: int | None = None, resize: ResizeMode = "squash"
    ) -> np.ndarray:
        """Decode and resize all files.

        Args:
            size: The output (height, width). Defaults to the size that all files have.
            channels: 1 or 3. Defaults to 1 if all images are grayscale, else 3.
            resize: "squash" ignores the aspect ratio, and "crop" keeps it by cropping at the center.

        Returns:
            (N, H, W, C) uint8 pixels, memory-mapped from the cache unless there are only a few files.

        Raises:
            UserError: If a file cannot be decoded, `size` is None and the sizes differ, or the result does not fit
                in memory or on disk.
        """
        cache_path = self._get_cache_path(size, channels, resize) if len(self) >= MIN_CACHED_FILE_COUNT else None
        if cache_path and has_valid_checksum(cache_path):
            with suppress(OSError):  # the cache may be read-only
                os.utime(cache_path)
            return np.load(cache_path, mmap_mode="r")
        size = size or self._get_common_size()
        channels = channels or (1 if all(map(_is_grayscale, self.paths)) else 3)
        image_bytes, task = math.prod(size) * channels, f"Decoding {len(self):,} images to {size[0]}x{size[1]}"
        images = self.map(lambda path: _decode_image(path, size, channels, resize))
        if cache_path is None:
            require_memory(2 * len(self) * image_bytes, task, _MEMORY_HINT)
            return np.stack(list(images))
        require_memory(_MAX_FILES_PER_TASK * image_bytes, task, _MEMORY_HINT)
        require_disk_space(len(self) * image_bytes, cache_path.parent, task, f"{_MEMORY_HINT} Or set JAXDIGITS_CACHE.")
        _evict_expired_entries(cache_path.parent)
        save_rows(cache_path, images, (len(self), *size, channels), np.uint8)
        write_checksum(cache_path)
        return np.load(cache_path, mmap_mode="r")

    def map[T](self, function: Callable[[str], T]) -> Iterator[T]:
        """Call `function` on each path in a thread pool.

        Args:
            function: Takes a path, and raises `UserError` if the file is unreadable.

        Yields:
            The results, in the order of `paths`.

        Raises:
            UserError: After the last file, with the messages of the files that failed.
        """
        errors: list[str] = []
        worker_count = min(os.cpu_count() or 1, 16)
        files_per_task = min(_MAX_FILES_PER_TASK, len(self) // (2 * worker_count) + 1)

        def run_task(paths: tuple[str, ...]) -> list[T]:
            results = []
            for path in paths:
                try:
                    results.append(function(path))
                except UserError as error:
                    errors.append(str(error))
            return results

        with ThreadPoolExecutor(worker_count) as pool:
            for results in pool.map(run_task, batched(self.paths, files_per_task)):
                yield from results
        if errors:
            summary = f"{len(errors):,} of {len(self):,} images cannot be read. Remove or replace them."
            raise UserError("\n".join([summary, *sorted(errors)[:20]]))

    def _get_common_size(self) -> Size:
        path_by_size = dict(zip(list(self.map(_read_oriented_size)), self.paths, strict=True))
        if len(path_by_size) > 1:
            first, second, *_ = (f"{path} is {height}x{width}" for (height, width), path in path_by_size.items())
            raise UserError(f"The image sizes differ: {first} and {second}. Set `image_size`, such as [64, 64].")
        return next(iter(path_by_size))

    def _get_cache_path(self, *decode_arguments: object) -> Path:
        key = xxhash.xxh3_128(repr((_CACHE_VERSION, decode_arguments)).encode())
        for path in self.paths:
            with suppress(OSError):  # reported when the file is decoded
                stat = Path(path).stat()
                key.update(repr((path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
        return get_cache_directory("images") / f"{key.hexdigest()}.npy"


def open_image(path: PathLike, min_size: Size | None = None, *, keep_alpha: bool = False) -> "Image":
    """Decode `path` to 8-bit grayscale or RGB. Transparency is composited on white, or kept as RGBA by `keep_alpha`.

    With `min_size`, a JPEG may be decoded at 1/2, 1/4 or 1/8 scale, which is much faster.
    """
    from PIL import Image, ImageOps

    with _open_lazily(path) as image:
        if min_size:
            image.draft(None, min_size if _has_swapped_axes(image) else min_size[::-1])
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
        if image.mode.startswith(("I", "F")):
            return Image.fromarray(_convert_to_uint8(image))
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        if image.has_transparency_data and keep_alpha:
            return image.convert("RGBA")
        if image.has_transparency_data:
            return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(mode)
        return image if image.mode == mode else image.convert(mode)


def read_pixels(path: str) -> np.ndarray:
    """Return the (H, W, C) pixels of `path` at full size, with C = 1 if its RGB channels are equal."""
    pixels = np.atleast_3d(np.asarray(open_image(path)))
    return pixels[..., :1] if pixels.shape[-1] == 3 and all((row == row[:, :1]).all() for row in pixels) else pixels


def resize_images(x: np.ndarray, size: Size, resize: ResizeMode) -> np.ndarray:
    """Resize the NHWC images `x` to `size` with the filter used for image files, keeping their dtype and channels."""
    from PIL import Image

    if x.shape[1:3] == tuple(size):
        return x
    shape = (len(x), *size, x.shape[-1])
    if not isinstance(x, np.memmap):
        task = f"Resizing {len(x):,} images to {size[0]}x{size[1]}"
        require_memory(math.prod(shape) * x.itemsize, task, _MEMORY_HINT)

    def resize_channels(image: np.ndarray) -> np.ndarray:
        return np.dstack([_resize_image(Image.fromarray(plane), size, resize) for plane in np.moveaxis(image, -1, 0)])

    return concatenate_chunks((resize_channels(image)[None] for image in x), shape, x.dtype, like=x)


@contextmanager
def _open_lazily(path: PathLike) -> Iterator["Image"]:
    """Read only the header of `path`. Any exception in the block becomes a `UserError` that names the file."""
    from PIL import Image

    try:
        with Path(path).open("rb") as file:
            yield Image.open(file, formats=_get_allowed_formats())
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{path}: the file is empty, or not an image.") from error
    except Exception as error:  # Pillow's decoders raise many exception types on corrupt files
        raise UserError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


@cache
def _get_allowed_formats() -> tuple[str, ...]:
    """Restrict Pillow to the formats of `IMAGE_SUFFIXES`. Some of its other plugins run external programs."""
    from PIL import Image

    return tuple({name for suffix, name in Image.registered_extensions().items() if suffix in IMAGE_SUFFIXES})


def _resize_image(image: "Image", size: Size, resize: ResizeMode) -> "Image":
    from PIL import Image, ImageOps

    return (ImageOps.fit if resize == "crop" else Image.Image.resize)(image, size[::-1], Image.Resampling.BILINEAR)


def _decode_image(path: str, size: Size, channels: int, resize: ResizeMode) -> np.ndarray:
    image, mode = open_image(path, min_size=size), "L" if channels == 1 else "RGB"
    if image.size != size[::-1]:
        image = _resize_image(image, size, resize)
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _convert_to_uint8(image: "Image") -> np.ndarray:
    values = np.asarray(image)
    white_level = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    if not 0 <= values.min() <= values.max() <= white_level:
        raise ValueError(f"its values range from {values.min()} to {values.max()}, expected 0 to {white_level}.")
    pixels = np.rint(values * (255 / white_level)).astype(np.uint8)
    return np.where(values == image.info.get("transparency", -1), np.uint8(255), pixels)


def _has_swapped_axes(image: "Image") -> bool:
    return image.getexif().get(_EXIF_ORIENTATION_TAG) in (5, 6, 7, 8)


def _read_oriented_size(path: str) -> Size:
    with _open_lazily(path) as image:
        # Pillow already applies the orientation to the size of a TIFF.
        return image.size if image.format != "TIFF" and _has_swapped_axes(image) else image.size[::-1]


def _is_grayscale(path: str) -> bool:
    try:
        with _open_lazily(path) as image:
            return image.mode == "L" or read_pixels(path).shape[-1] == 1
    except UserError:
        return True  # `decode` reports all unreadable files together


def _evict_expired_entries(directory: Path) -> None:
    for path in directory.glob("*.npy"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > CACHE_EXPIRY_DAYS * 86400:
                path.unlink()
                get_checksum_path(path).unlink()
