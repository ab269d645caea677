"""The `study` and `compare` commands."""

import tomllib
from collections.abc import Iterable
from typing import Annotated, Any

from typer import Argument, Option

import jaxdigits as jd
from jaxdigits.cli import options, output
from jaxdigits.errors import UserError


def study(
    recipe: options.Recipe,
    data: Annotated[str, Option(help=options.DATA_HELP)],
    seeds: Annotated[int | None, Option(help="The seed count. Defaults to 5, or 1 with --folds or --grid.")] = None,
    folds: Annotated[int | None, Option(help="Cross-validate with this many folds.")] = None,
    grid: Annotated[list[str] | None, Option(metavar="KEY=A,B", help="Sweep a setting. Repeatable.")] = None,
    trials: Annotated[int | None, Option(help="Sample this many points of the grid at random.")] = None,
    test: options.Test = None,
    out: options.Out = None,
    epochs: options.Epochs = None,
    settings: options.Settings = None,
    target: options.Target = None,
    keys: options.Keys = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    checkpoint_interval: options.CheckpointInterval = None,
    devices: Annotated[int | None, Option(help="The maximum number of members to train concurrently.")] = None,
    vectorize: Annotated[int, Option(help="The maximum number of members to train in one program.")] = 1,
    platform: options.Platform = None,
    as_json: options.Json = False,
) -> None:
    """Repeat, cross-validate or sweep a recipe. Other commands take the output directory as an ensemble."""
    if trials is not None and not grid:
        raise UserError("--trials needs a grid to sample. Pass --grid KEY=A,B.")
    config = options.build_recipe(recipe, settings, epochs=epochs, checkpoint_interval=checkpoint_interval)
    design = {"space": grid and parse_grid(grid), "trials": trials, "folds": folds, "seeds": seeds}
    run_study: Any = jd.sweep if grid else jd.repeat if folds is None else jd.cross_validate
    result = run_study(
        config,
        options.resolve_data(data, keys, target) if keys else data,
        **{name: value for name, value in design.items() if value is not None},
        test=test and options.resolve_data(test, keys),
        target=target,
        out=out if out or resume else options.choose_output_directory(f"{config.name}-study"),
        resume=resume,
        overwrite=overwrite,
        devices=devices,
        vectorize=vectorize,
        platform=platform,
    )
    footer = f"Saved in {result.path}, after {result.seconds['total']:.1f} s."
    output.print_result(as_json, result.to_dict(), result, footer)


def compare(
    first: Annotated[str, Argument(help="The directory or gs:// URL of a study.")],
    second: Annotated[str, Argument(help="That of another study on the same data.")],
    split: Annotated[str | None, Option(help="test or validation.")] = None,
    alpha: Annotated[float, Option(help="The significance level.")] = 0.05,
    as_json: options.Json = False,
) -> None:
    """Test whether the difference between two studies is statistically significant."""
    studies: Any = jd.load(first), jd.load(second)
    comparison = jd.compare(*studies, split=split, alpha=alpha)
    output.print_result(as_json, comparison.to_dict(), comparison)


def parse_grid(axes: Iterable[str]) -> dict[str, list[Any]]:
    """Parse KEY=A,B strings into a search space. Each value is parsed as by `--set`."""
    space = {}
    for axis in axes:
        key, _, text = (part.strip() for part in axis.partition("="))
        if not text or key in space:
            raise UserError(f"--grid takes each key once, with its values, such as batch_size=64,128, got '{axis}'.")
        try:
            space[key] = tomllib.loads(f"values = [{text}]")["values"]  # a value may itself contain commas
        except tomllib.TOMLDecodeError:
            space[key] = [options.parse_settings([f"{key}={value}"])[key] for value in text.split(",")]
    return space
