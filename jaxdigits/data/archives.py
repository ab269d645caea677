"""Reading gzip and zip files, with limits against decompression bombs."""

import gzip
import io
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import xxhash

from jaxdigits.data.checksums import has_valid_checksum, write_checksum
from jaxdigits.errors import UserError
from jaxdigits.utils.filesystem import get_cache_directory
from jaxdigits.utils.resource_limits import require_disk_space, require_memory

MAX_COMPRESSION_RATIO = 100  # that of a pixel CSV is about 9
MAX_UNCHECKED_BYTES = 256 << 20  # content up to this size may have any compression ratio
MAX_ARCHIVE_DEPTH = 3  # Kaggle nests zip files

LARGE_DATA_HINT = "Save data of this size as .npy, which is memory-mapped."


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".zip")


def is_hidden_file(name: str) -> bool:
    """Match dotfiles, Office lock files and macOS metadata."""
    return name.startswith((".", "~$")) or name == "__MACOSX"


def get_decompressed_name(path: Path) -> str:
    """Return `train.csv` for `train.csv.gz`, and for a zip archive that contains only that file."""
    if path.suffix.lower() == ".zip":
        with translate_read_errors(path), zipfile.ZipFile(path) as archive:
            members = _list_members(archive)
        return Path(members[0].filename).name if len(members) == 1 else path.name
    return path.stem if is_compressed(path) else path.name


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Re-raise I/O and decompression errors as a `UserError` that names `path`."""
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is corrupt or truncated ({error}). Download or copy it again.") from error
    except (OSError, RuntimeError) as error:  # zipfile raises RuntimeError for encryption and unknown methods
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def read_bytes(path: Path) -> bytes:
    """Return the content of `path`, decompressed if it is a gzip file or a zip archive of one file."""
    with translate_read_errors(path), path.open("rb") as file:
        check_memory_to_read(path, path.stat().st_size)
        if not is_compressed(path):
            return file.read()
        content = io.BytesIO()
        with _open_decompressed(path, file) as stream:
            while content.write(stream.read(16 << 20)):  # checked after each chunk, so that a bomb fails early
                _check_compression_ratio(path, content.tell(), compressed_bytes=file.tell())
                check_memory_to_read(path, content.tell())
        return content.getvalue()


def check_memory_to_read(path: Path, byte_count: int) -> None:
    """Check that the content of `path` and the arrays parsed from it fit in memory together."""
    require_memory(2 * byte_count, f"Reading {path}", LARGE_DATA_HINT)


def validate_archive_size(path: Path, archive: zipfile.ZipFile) -> int:
    """Return the declared size of the content. `zipfile` enforces it only for stored and deflated members."""
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise UserError(f"{path} uses an unsupported compression method. Extract it and pass the result.")
    byte_count = sum(member.file_size for member in archive.infolist())
    _check_compression_ratio(path, byte_count, path.stat().st_size)
    return byte_count


def extract_archive(path: Path, depth: int) -> Path:
    """Return the cache directory with the files of the zip archive `path`, which is inside `depth` other archives."""
    if depth >= MAX_ARCHIVE_DEPTH:
        raise UserError(f"{path.name} is nested in {depth} other archives. If you trust them, extract them first.")
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        members, byte_count = _list_members(archive), validate_archive_size(path, archive)
        key = xxhash.xxh3_64_hexdigest(repr([(member.filename, member.CRC) for member in members]).encode())
        directory = get_cache_directory("unpacked") / key / path.stem
        if not has_valid_checksum(directory):
            hint = "Set JAXDIGITS_CACHE to move the cache."
            require_disk_space(byte_count, directory.parent, f"Extracting {path}", hint)
            directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
                for member in members:  # each file is replaced atomically, since another process may be reading it
                    extracted = Path(archive.extract(member, temporary_directory))
                    destination = directory / extracted.relative_to(os.path.normpath(temporary_directory))
                    destination.parent.mkdir(parents=True, exist_ok=True)
                    extracted.replace(destination)
            write_checksum(directory)
    return directory


def _check_compression_ratio(path: Path, byte_count: int, compressed_bytes: int) -> None:
    if byte_count > max(MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        limits = f"{MAX_UNCHECKED_BYTES >> 20} MiB and {MAX_COMPRESSION_RATIO} times its compressed size"
        hint = "If you trust it, decompress it and pass the result."
        raise UserError(f"{path} decompresses to more than {limits}. {hint}")


def _open_decompressed(path: Path, file: IO[bytes]) -> IO[bytes] | gzip.GzipFile:
    if path.suffix.lower() == ".gz":
        return gzip.GzipFile(fileobj=file)
    archive = zipfile.ZipFile(file)
    if len(members := _list_members(archive)) != 1:
        raise UserError(f"{path} contains {len(members)} files, expected 1. Extract it and pass one file.")
    validate_archive_size(path, archive)
    return archive.open(members[0])


def _list_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    files = [member for member in archive.infolist() if not member.is_dir()]
    return [member for member in files if not any(map(is_hidden_file, Path(member.filename).parts))]
