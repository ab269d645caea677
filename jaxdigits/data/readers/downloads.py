"""Named datasets, which Pooch downloads, verifies and caches."""

import gzip
import io
import os
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jaxdigits.errors import UserError
from jaxdigits.utils.filesystem import get_cache_directory

MIRROR_VARIABLE = "JAXDIGITS_MIRROR"
MAX_FILE_BYTES = 64 << 20  # compressed or not; the largest file decompresses to 45 MiB
TIMEOUT_SECONDS = (3, 15)  # connect timeout, read timeout
RETRY_COUNT = 2

_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class Download:
    url: str
    sha256: dict[str, str]
    """The digest of each cached file. All are served as `.gz`; one without that suffix is cached decompressed."""


DOWNLOADS = {
    "mnist": Download(
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        {
            "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        },
    ),
    "fashion-mnist": Download(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        {
            "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        },
    ),
    "kannada-mnist": Download(
        "https://raw.githubusercontent.com/vinayprabhu/Kannada_MNIST/master/data/output_tensors/MNIST_format",
        {
            "X_kannada_MNIST_train-idx3-ubyte.gz": "11785e1e0846a852266d5323a51c1b495c207ad2acbeaaaf108211163481b212",
            "y_kannada_MNIST_train-idx1-ubyte.gz": "ef11e1d3e378fefbe78d4c9913dc9617c83fc5f9240b090121fcc335b5642201",
            "X_kannada_MNIST_test-idx3-ubyte": "be3a7f7fd24b3eb62f28ab1e3f9e5a380738e87000f99417c14f94ca89616cf4",
            "y_kannada_MNIST_test-idx1-ubyte": "2a4fb3eec0877aa3d4ab80d8f59374733af9b2b2966e8be0e50efe715f443a4d",
        },
    ),
}


class _SizeLimitedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() > MAX_FILE_BYTES:
            raise OSError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        return super().write(data)


def download_dataset(name: str) -> Path:
    """Return the directory of a named dataset's IDX files, after downloading those that are missing or corrupt."""
    import pooch

    directory, mirror = get_cache_directory("downloads") / name, os.environ.get(MIRROR_VARIABLE)
    base_url = f"{mirror.rstrip('/')}/{name}" if mirror else DOWNLOADS[name].url
    registry = DOWNLOADS[name].sha256
    urls = {file_name: f"{base_url}/{file_name.removesuffix('.gz')}.gz" for file_name in registry}
    cache = pooch.Pooch(directory, base_url, registry, urls, retry_if_failed=RETRY_COUNT)
    hint = f"Try again, set {MIRROR_VARIABLE} to a mirror, or pass a directory that contains the files."
    hint += " The bundled 'mnist-sample' needs no network."
    for file_name, url in urls.items():
        try:
            cache.fetch(file_name, downloader=partial(_download_file, decompress=not file_name.endswith(".gz")))
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"Cannot download {url} to {directory}: {_find_root_cause(error)}. {hint}") from error
        except ValueError as error:
            raise UserError(f"{url} does not match its checksum, so it was discarded. {hint}") from error
    return directory


def _download_file(url: str, output_path: str, _cache: object, *, decompress: bool) -> None:
    """Download the `.gz` file at `url` to `output_path`. Implements the Pooch downloader protocol.

    Servers send `Content-Encoding: gzip` both for the file's own compression and for a second layer. So the body is
    read undecoded, and its content distinguishes the two cases.
    """
    import pooch

    def disable_decoding(response: Any, **_: Any) -> None:
        response.raw.headers.pop("Content-Encoding", None)

    body = _SizeLimitedBuffer()
    options = {"headers": {"Accept-Encoding": "gzip"}, "hooks": {"response": disable_decoding}}
    pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=1 << 16, **options)(url, body, None)
    compressed = body.getvalue()
    content = _decompress_gzip(compressed)
    if content.startswith(_GZIP_MAGIC):
        compressed, content = content, _decompress_gzip(content)
    Path(output_path).write_bytes(content if decompress else compressed)


def _decompress_gzip(compressed: bytes) -> bytes:
    return gzip.GzipFile(fileobj=io.BytesIO(compressed)).read(MAX_FILE_BYTES)


def _find_root_cause(error: BaseException) -> BaseException:
    """Return the innermost exception, such as 'Connection refused', without the wrappers of the HTTP libraries."""
    cause = error.__cause__ or error.__context__
    return _find_root_cause(cause) if cause else error
