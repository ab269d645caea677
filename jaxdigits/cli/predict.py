"""The `predict` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import jaxdigits as jd
from jaxdigits.cli import options, output
from jaxdigits.errors import UserError


def predict(
    run: options.Run,
    data: Annotated[list[str], Argument(help="Files, directories or images.")],
    out: Annotated[str | None, Option(metavar="PATH", help="The CSV file to write. Defaults to stdout.")] = None,
    like: Annotated[str | None, Option(metavar="SAMPLE.csv", help="Write a submission in this file's format.")] = None,
    submission: Annotated[bool, Option("--submission", help="Write a submission: ImageId,Label or id,label.")] = False,
    probabilities: Annotated[bool, Option("--probabilities", help="Add a column for each class.")] = False,
    split: options.Split = None,
    handwriting: options.Handwriting = False,
    tta: options.Tta = None,
    keys: options.Keys = None,
    platform: options.Platform = None,
    as_json: options.Json = False,
) -> None:
    """Write id,label,confidence for each input in order, or a Kaggle submission."""
    if out is None and (like or submission or as_json):
        raise UserError("--like, --submission and --json need --out, the file to write.")
    if probabilities and (like or submission):
        raise UserError("A submission's columns follow its sample (--like). Remove --probabilities.")
    inputs = [Path(path) for path in (*data, like) if path]
    if out and Path(out).exists() and any(path.exists() and path.samefile(out) for path in inputs):
        raise UserError(f"--out {out} is one of the inputs. Choose another path.")
    source = options.resolve_data(data, keys)
    predictions = jd.predict(jd.load(run), source, split=split, handwriting=handwriting, tta=tta, platform=platform)
    if out and (like or submission):
        predictions.to_submission(out, like=like)
    else:
        predictions.to_csv(out or sys.stdout, probabilities=probabilities)
    if as_json:
        output.print_result(as_json, {"examples": len(predictions), "blank": int(predictions.blank.sum()), "path": out})
    elif out:
        print(f"Wrote {len(predictions):,} predictions to {out}.", file=sys.stderr)
