"""The `train` command."""

import os
import sys
from typing import Annotated

from typer import Option

import jaxdigits as jd
from jaxdigits.cli import options, output
from jaxdigits.errors import UserError, log


def train(
    recipe: options.Recipe = "mnist-fast",
    data: Annotated[str | None, Option(help=f"{options.DATA_HELP} Digit recipes default to mnist-sample.")] = None,
    test: options.Test = None,
    out: options.Out = None,
    epochs: options.Epochs = None,
    seed: Annotated[int | None, Option(help="The seed of the initialization, batch order and augmentation.")] = None,
    settings: options.Settings = None,
    target: options.Target = None,
    keys: options.Keys = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    checkpoint_interval: options.CheckpointInterval = None,
    init: Annotated[str | None, Option(metavar="RUN", help="Start from this run's weights.")] = None,
    tensorboard: Annotated[str | None, Option(metavar="PATH", help="Log each epoch to this directory.")] = None,
    devices: Annotated[int | None, Option(help="The maximum number of devices.")] = None,
    distributed: Annotated[bool, Option("--distributed", help="Join a jax.distributed cluster, on each host.")] = False,
    platform: options.Platform = None,
    as_json: options.Json = False,
) -> None:
    """Train a recipe, and evaluate the data's test split."""
    config = options.build_recipe(recipe, settings, epochs=epochs, seed=seed, checkpoint_interval=checkpoint_interval)
    out = out if out or resume else options.choose_output_directory(config.name)
    out = _join_cluster(out) if distributed else out
    source = options.resolve_data(data, keys, target) if keys or data is None else data
    run = jd.fit(
        config,
        _get_default_data(config) if source is None else source,
        test=test and options.resolve_data(test, keys),
        target=target,
        out=out,
        resume=resume,
        overwrite=overwrite,
        init=init,
        tensorboard=tensorboard,
        devices=devices,
        platform=platform,
    )
    footer = f"Saved in {run.path}, after {run.seconds['total']:.1f} s."
    output.print_result(as_json, run.to_dict(), run.validation, run.test, footer)


def _join_cluster(out: str | None) -> str | None:
    """Initialize jax.distributed, and return the `out` of process 0, since the default contains the local time."""
    from jaxdigits.distributed import multihost

    # Gloo logs its connections to file descriptor 1, which would break --json, so that becomes stderr.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)
    multihost.initialize_cluster()
    jd.setup()
    return multihost.all_gather_text(out or "")[0] or None


def _get_default_data(recipe: "jd.Recipe") -> str:
    """Return the bundled sample, unless `recipe` is for photos or tables."""
    if (recipe.usual_shape, recipe.task, recipe.image_size) != ((28, 28, 1), "multiclass", None):
        raise UserError(f"The recipe {recipe.name} needs --data: it is not for the bundled MNIST sample.")
    log.warning("No --data was given, so this trains on the bundled MNIST sample.")
    return "mnist-sample"
