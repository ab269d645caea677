"""Checks of memory and disk space, before anything is allocated.

Callers pass a lower bound of the required size, so that no operation that could succeed is rejected.
"""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from jaxdigits.errors import UserError

_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def get_memory_limit() -> int:
    """Return the minimum, in bytes, of the physical memory and the limits of this container and this process."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):  # no container, or "max"
        limits.append(int(_CGROUP_MEMORY_LIMIT.read_text()))
    if psutil.LINUX:
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_DATA)[0])
    return min(limit for limit in limits if limit > 0)


def require_memory(size: int, operation: str, hint: str) -> None:
    """Raise `UserError` if `size` bytes exceed the memory limit."""
    if size > (limit := get_memory_limit()):
        sizes = f"at least {size / 1e9:,.1f} GB of memory, and the limit is {limit / 1e9:,.1f} GB"
        raise UserError(f"{operation} needs {sizes}. {hint}")


def require_disk_space(size: int, directory: Path, operation: str, hint: str) -> None:
    """Raise `UserError` if `size` bytes exceed the free space for `directory`, which need not exist."""
    ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if size > (free := shutil.disk_usage(ancestor).free):
        raise UserError(f"{operation} needs {size / 1e9:,.1f} GB in {directory}: {free / 1e9:,.1f} GB is free. {hint}")
