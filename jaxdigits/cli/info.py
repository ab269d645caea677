"""The read-only commands: `inspect`, `summary`, `recipes` and `devices`."""

from itertools import islice
from typing import Annotated, Any

from typer import Argument, Option

import jaxdigits as jd
from jaxdigits.cli import options, output
from jaxdigits.utils.formatting import TextTable, format_shape

_MAX_PRINTED_CLASSES = 20


def inspect(
    data: Annotated[str, Argument(help=options.DATA_HELP)],
    target: options.Target = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Show shapes, class counts, duplicates and overlap between splits."""
    record, lines = jd.inspect_data(jd.load_data(options.resolve_data(data, keys, target))), []
    for name, split in record["splits"].items():
        shape = format_shape(split["shape"]) if split["shape"] else "mixed"
        lines.append(f"{name}: {split['examples']:,} examples of shape {shape}, {split['duplicates']:,} duplicates")
        if classes := split["classes"]:
            counts = ", ".join(f"{label}: {count:,}" for label, count in islice(classes.items(), _MAX_PRINTED_CLASSES))
            lines.append(f"  {len(classes):,} classes ({counts}{', ...' * (len(classes) > _MAX_PRINTED_CLASSES)})")
    lines += [f"{count:,} rows are in both {pair.replace('/', ' and ')}" for pair, count in record["overlap"].items()]
    output.print_result(as_json, record, *lines)


def summary(
    recipe: options.Recipe,
    data: Annotated[str | None, Option(help="Take the input shape and the classes from this data.")] = None,
    settings: options.Settings = None,
    target: options.Target = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's layers, shapes, parameters and FLOPs."""
    result = jd.summary(options.build_recipe(recipe, settings), options.resolve_data(data, keys, target))
    output.print_result(as_json, result.to_dict(), result)


def recipes(as_json: options.Json = False) -> None:
    """List the named recipes. With --json, include all their settings."""
    presets: dict[str, Any] = dict(jd.RECIPES)
    rows, models = [], ["hidden layers"]
    for name, recipe in presets.items():
        length = f"{recipe.steps:,} steps" if recipe.steps else f"{recipe.epochs:,}"
        rows.append((name, recipe.task, f"{recipe.optimizer.name} {recipe.optimizer.learning_rate:g}", length))
        labels = [recipe.backbone and recipe.backbone.weights, *(layer.label for layer in recipe.model)]
        models.append(", ".join(filter(None, labels)) or "none")
    table = TextTable(("recipe", "task", "optimizer", "epochs"), rows).format_lines()
    record = {"recipes": {name: recipe.to_dict() for name, recipe in presets.items()}}
    output.print_result(as_json, record, *map("  ".join, zip(table, models, strict=True)))


def devices(as_json: options.Json = False) -> None:
    """List JAX's devices, and diagnose common installation problems."""
    from jaxdigits.distributed.diagnostics import diagnose

    record = diagnose()
    lines = [f"platform: {record['platform']}, {len(record['devices'])} devices, {record['cores']} CPU cores"]
    lines += [f"  {device['id']}: {device['kind']} on host {device['host']}" for device in record["devices"]]
    lines.append(", ".join(f"{name} {version}" for name, version in record["versions"].items()))
    output.print_result(as_json, record, *lines, *record["advice"] or ["No installation problem found."])
