"""The `export` command."""

import json
from typing import Annotated

from typer import Option

import jaxdigits as jd
from jaxdigits.cli import options, output


def export(
    run: options.Run,
    out: Annotated[str | None, Option(metavar="PATH", help="The output directory. Defaults to RUN/export.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an export of other weights in --out.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a standalone predictor: StableHLO, ONNX and safetensors."""
    directory = jd.export(jd.load(run), out, overwrite=overwrite)
    metadata = json.loads((directory / "model.json").read_bytes())
    message = f"Wrote model.json, {', '.join(metadata['files'])} to {directory}."
    output.print_result(as_json, {"path": str(directory), **metadata}, message)
