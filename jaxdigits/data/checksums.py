"""Checksums of cache entries. An entry that is incomplete, zeroed or otherwise corrupt is rebuilt, never read."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import xxhash

from jaxdigits.utils.filesystem import write_atomically


def write_checksum(entry: Path) -> None:
    """Mark `entry`, a file or a directory, as complete by storing its checksum next to it."""
    with write_atomically(get_checksum_path(entry)) as temporary_path:
        temporary_path.write_bytes(_compute_checksum(entry))


def has_valid_checksum(entry: Path) -> bool:
    """Return whether `entry` exists and is unchanged since `write_checksum`."""
    try:
        return get_checksum_path(entry).read_bytes() == _compute_checksum(entry)
    except OSError:
        return False


def get_checksum_path(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.xxh3")


def _compute_checksum(entry: Path) -> bytes:
    paths: Iterable[Path] = filter(Path.is_file, sorted(entry.rglob("*"))) if entry.is_dir() else [entry]
    checksum = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: checksum)  # type: ignore[arg-type, return-value]
    return checksum.digest()
