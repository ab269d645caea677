"""The calls to Orbax. Its import is slow and logs, so only `serialization.silence_orbax` imports this module."""

import asyncio
import os
from collections.abc import Awaitable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxdigits.utils.filesystem import is_gcs_path, list_names


def open_manager(directory: Path) -> ocp.CheckpointManager:
    """Return a synchronous manager for process 0 alone, which has every array, so a save needs no barrier.

    It has no preservation policy: Orbax would apply one before the new checkpoint is verified, and to every
    numbered directory, including the user's.
    """
    options = ocp.CheckpointManagerOptions(
        enable_async_checkpointing=False,
        lightweight_initialize=True,
        multiprocessing_options=ocp.options.MultiprocessingOptions(active_processes={0}),
    )
    handlers = {"arrays": _build_array_handler(), "facts": ocp.JsonCheckpointHandler()}
    registry = ocp.handlers.create_default_handler_registry(**handlers)
    return ocp.CheckpointManager(_convert_path(directory), options=options, handler_registry=registry)


def build_save_args(arrays: dict[str, np.ndarray], metadata: dict[str, Any]) -> ocp.args.Composite:
    return ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays), facts=ocp.args.JsonSave(metadata))


def restore_arrays(path: Path) -> dict[str, np.ndarray]:
    """Restore the item at `path` through its handler, which needs no manager and no write permission."""
    return _build_array_handler().restore(_convert_path(path))


def _build_array_handler() -> Any:
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, _AwaitAllHandler()))
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)


class _AwaitAllHandler(ocp.type_handlers.NumpyHandler):
    """Awaits every array before it raises. Orbax abandons the others, and each then prints a traceback."""

    async def deserialize(self, infos: Any, args: Any = None) -> list[np.ndarray]:
        # Under a path with glob characters, jaxdigits 0.1.0 wrote the per-process database but no merged one.
        if "manifest.ocdbt" not in list_names(directory := infos[0].parent_dir):
            infos = [info.replace(parent_dir=directory / "ocdbt.process_0") for info in infos]
        read = super().deserialize
        results = await _await_all(read([info], [arg]) for info, arg in zip(infos, args, strict=True))
        return [array for (array,) in results]

    async def _background_serialize(self, values: Any, infos: Any, args: Any = None) -> None:
        write = super()._background_serialize  # private, but the public `serialize` returns before any write ends
        await _await_all(write([value], [info], [arg]) for value, info, arg in zip(values, infos, args, strict=True))


async def _await_all(awaitables: Iterable[Awaitable[Any]]) -> list[Any]:
    tasks = list(map(asyncio.ensure_future, awaitables))
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


class _LocalPath(type(epath.Path())):  # type: ignore[misc]
    """epath's `glob` treats the directory as part of the pattern, so Orbax would not find its own files."""

    def glob(self, pattern: str) -> Iterator["_LocalPath"]:
        return map(_LocalPath, Path(os.fspath(self)).glob(pattern))


def _convert_path(path: Path) -> Any:
    """epath reads /gs/x and /s3/x as URLs. /../gs/x is the same local path, and epath does not rewrite it."""
    if is_gcs_path(path):
        return path
    return _LocalPath(path if str(epath.Path(path)) == str(path) else f"/..{path}")
