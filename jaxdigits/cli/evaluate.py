"""The `evaluate` command."""

from typing import Annotated

from typer import Option

import jaxdigits as jd
from jaxdigits.cli import options, output

_MAX_PRINTED_CLASSES = 200


def evaluate(
    run: options.Run,
    data: Annotated[str, Option(help=options.DATA_HELP)],
    split: options.Split = None,
    handwriting: options.Handwriting = False,
    tta: options.Tta = None,
    target: options.Target = None,
    keys: options.Keys = None,
    platform: options.Platform = None,
    as_json: options.Json = False,
) -> None:
    """Evaluate the labeled test split, else the validation split, else all examples."""
    source = options.resolve_data(data, keys, target)
    evaluation = jd.evaluate(jd.load(run), source, split=split, handwriting=handwriting, tta=tta, platform=platform)
    table = evaluation.class_table(_MAX_PRINTED_CLASSES) if evaluation.classes else None
    lines = [table.caption, *table.format_lines()] if table else []
    output.print_result(as_json, evaluation.to_dict(), evaluation, *lines)
