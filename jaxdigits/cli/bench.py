"""The `bench` command."""

from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

import jaxdigits as jd
from jaxdigits.cli import options, output
from jaxdigits.utils.formatting import TextTable

_HEADER = "recipe", "batch", "devices", "precision", "ms/step", "examples/s", "compile", "GFLOP/s", "of peak"


def bench(
    recipes: Annotated[list[str] | None, Argument(metavar="[RECIPE]...", help="Defaults to mnist-cnn.")] = None,
    batch_size: Annotated[list[int] | None, Option(help="A batch size to time. Repeatable.")] = None,
    devices: Annotated[list[int] | None, Option(help="A number of devices to time. Repeatable.")] = None,
    settings: options.Settings = None,
    seconds: Annotated[float, Option(min=0, help="The duration of each measurement.")] = 2.4,
    trace: Annotated[str | None, Option(metavar="PATH", help="Write a profiler trace to this directory.")] = None,
    platform: options.Platform = None,
    as_json: options.Json = False,
) -> None:
    """Time the training loop on synthetic data, with augmentation off."""
    overrides = options.parse_settings(settings)
    configs = [jd.recipe(name, augment=None).replace(overrides) for name in recipes or ["mnist-cnn"]]
    configs = [each.replace(batch_size=size) for each in configs for size in batch_size] if batch_size else configs
    device_counts: list[int | None] = [*devices] if devices else [None]
    measure = partial(jd.bench, seconds=seconds, platform=platform, trace=trace)
    timings = [measure(config, augment=config.augment, devices=count) for config in configs for count in device_counts]
    table = TextTable(_HEADER, [_format_row(timing) for timing in timings])
    output.print_result(as_json, {"results": [asdict(timing) for timing in timings]}, *table.format_lines())


def _format_row(timing: Any) -> tuple[str, ...]:
    setup = timing.recipe, str(timing.batch_size), f"{timing.devices} {timing.platform}", timing.precision
    speed = f"{timing.ms_per_step:.3g}", f"{timing.examples_per_second:,.0f}", f"{timing.compile_seconds:.1f} s"
    utilization = timing.flops_per_second / timing.peak_flops_per_second
    return *setup, *speed, f"{timing.flops_per_second / 1e9:,.0f}", f"{utilization:.0%}"
