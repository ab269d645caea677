"""The export directory, which is written atomically and may replace only an unmodified export."""

import hashlib
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jaxdigits.errors import UserError
from jaxdigits.utils.filesystem import translate_storage_errors, write_atomically

METADATA_FILE = "model.json"


def check_output_directory(directory: Path, weights_sha256: str, overwrite: bool) -> None:
    """Raise a `UserError` unless `directory` is absent, empty, or an export of these weights (any, if `overwrite`)."""
    with translate_storage_errors(f"export to {directory}"):
        if directory.resolve() == Path.cwd():
            raise UserError("`out` (--out) must not be the working directory, since an export replaces its directory.")
        paths = [path for path in directory.iterdir() if path.name != "__pycache__"] if directory.exists() else []
        stored = _read_stored_hashes(directory)
        for path in sorted(paths):
            if not stored or not (path.name == METADATA_FILE or _is_unmodified(path, stored["files"])):
                raise UserError(f"{path} is not part of an export, or was edited. Move it, or choose another `out`.")
    if stored and stored["weights_sha256"] != weights_sha256 and not overwrite:
        raise UserError(f"{directory} is an export of other weights. Change `out`, or pass `overwrite` (--overwrite).")


def write_export(directory: Path, files: dict[str, bytes], metadata: dict[str, Any]) -> None:
    """Replace `directory` with `files` and a `model.json` of `metadata` and their hashes. A failure changes nothing."""
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    files = files | {METADATA_FILE: json.dumps(metadata | {"files": hashes}, indent=2).encode()}
    with translate_storage_errors(f"export to {directory}"):
        target = directory.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent, ignore_cleanup_errors=True) as staging:
            new, backup = Path(staging, "new"), Path(staging, "backup")
            for name, content in files.items():
                with write_atomically(new / name) as temporary_path:
                    temporary_path.write_bytes(content)
            try:
                if target.exists():
                    target.rename(backup)
                new.rename(target)
            finally:
                if backup.exists() and not target.exists():
                    backup.rename(target)


def _read_stored_hashes(directory: Path) -> dict[str, Any] | None:
    """Return `files` and `weights_sha256` from `model.json`, or None if that is not an export's metadata."""
    try:
        metadata = json.loads((directory / METADATA_FILE).read_bytes())
        return {"files": dict(metadata["files"]), "weights_sha256": metadata["weights_sha256"]}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _is_unmodified(path: Path, hashes: dict[str, str]) -> bool:
    return path.name in hashes and hashlib.sha256(path.read_bytes()).hexdigest() == hashes[path.name]
