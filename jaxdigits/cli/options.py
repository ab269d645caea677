"""The options that several commands share, and their parsing.

Paths are typed as `str`, because `Path` would turn gs://bucket into gs:/bucket.
"""

import itertools
import time
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import jaxdigits as jd
from jaxdigits.errors import UserError

DATA_HELP = "A file, a directory, or mnist, fashion-mnist, kannada-mnist, mnist-sample or tfds:NAME."

Recipe = Annotated[str, Argument(metavar="RECIPE", help="A recipe's name, or a TOML file.")]
Run = Annotated[str, Argument(metavar="RUN", help="The directory or gs:// URL of a run or a study.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Target = Annotated[str | None, Option(metavar="COLUMN", help="A table's column to predict.")]
Keys = Annotated[str | None, Option(metavar="X,Y", help="The names of the inputs and labels in an .npz.")]
Platform = Annotated[str | None, Option(help="cpu, gpu or tpu. It is an error if that platform is unavailable.")]
Split = Annotated[str | None, Option(help="Use this split of the data.")]
Handwriting = Annotated[bool, Option("--handwriting", help="Extract the character from each photo or scan first.")]
Test = Annotated[str | None, Option(help="Labeled data to evaluate once, after training.")]
Epochs = Annotated[int | None, Option(help="The number of epochs.")]
Out = Annotated[str | None, Option(metavar="PATH", help="The output directory or gs:// URL. Defaults to one in runs/.")]
CheckpointInterval = Annotated[float | None, Option(help="Seconds between checkpoints. Automatic by default.")]
Resume = Annotated[bool, Option("--resume", help="Start, continue or return the run or study in --out.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run or study in --out.")]
Tta = Annotated[int | None, Option(metavar="N", help="Test-time augmentation: N copies, in place of the recipe's tta.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting. Repeatable.")]


def build_recipe(source: str, assignments: Iterable[str] | None, **flags: Any) -> "jd.Recipe":
    """Return the recipe `source` with the `--set` assignments applied, and then those `flags` that are not None."""
    given = {name: value for name, value in flags.items() if value is not None}
    return jd.recipe(source).replace(parse_settings(assignments) | given)


def parse_settings(assignments: Iterable[str] | None) -> dict[str, Any]:
    """Parse KEY=VALUE strings. A value is TOML if it parses as that, None if it is `none`, and otherwise a string."""
    settings = {}
    for assignment in assignments or ():
        key, separator, text = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise UserError(f"--set takes KEY=VALUE, such as batch_size=128, got '{assignment}'.")
        try:
            settings[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            is_none = text.lower() in ("none", "null") and not key.endswith(("scaling", "activation"))
            settings[key] = None if is_none else text
    return settings


def resolve_data(data: Any, keys: str | None, target: str | None = None) -> Any:
    """Load `data` if `keys` or `target` is given. Otherwise return it, for the API to load with the run's settings."""
    if not (target or keys):
        return data
    if data is None:
        raise UserError("--target and --keys need --data.")
    return jd.load_data(data, target=target, keys=keys.split(",") if keys else None)


def choose_output_directory(name: str) -> str:
    """Return an unused path under runs/, made of `name` and the local time."""
    stem = f"{Path(name).name}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (Path("runs", f"{stem}-{count}" if count > 1 else stem) for count in itertools.count(1))
    return next(str(path) for path in paths if not path.exists())
