"""Progress on stderr: a live bar in a terminal or notebook, and plain lines in a log."""

import math
import time
from collections.abc import Mapping
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from jaxdigits.errors import escape_control_characters

_REFRESH_INTERVAL_SECONDS = 0.1
_LOG_LINE_INTERVAL_SECONDS = 30
_MAX_TERMINAL_EPOCH_LINES = 50
_METRIC_FORMATS = {"loss": ".4f", "accuracy": ".2%", "mae": ".4g"}


class ProgressListener:
    """Receives the progress of a training loop, within a `with` block. This base class ignores it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Release the display, if there is one."""

    def update(self, step: int, metrics: Mapping[str, float], steps_per_second: float, batch_size: int) -> None:
        """Receive the running means of the epoch's `metrics` after `step`."""

    def end_epoch(self, row: Mapping[str, float], *, is_last: bool) -> None:
        """Receive the history `row` of the epoch that has ended."""


class ProgressBar(ProgressListener):
    """A log has a line for every epoch. A terminal has evenly spaced ones, and those that end after a long silence."""

    def __init__(
        self, title: str, step_count: int, *, enabled: bool, epoch_count: int = 1, monitor: str = "loss"
    ) -> None:
        self._console = Console(stderr=True, quiet=not enabled, highlight=False, markup=False)
        self._title, self._step_count, self._monitor = title, step_count, monitor
        self._is_live = enabled and (self._console.is_terminal or self._console.is_jupyter)
        columns = BarColumn(bar_width=10), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(
            *columns, console=self._console, transient=True, auto_refresh=False, disable=not self._is_live
        )
        self._task = self._bar.add_task("", total=step_count)
        self._epoch_stride = math.ceil(epoch_count / _MAX_TERMINAL_EPOCH_LINES) if self._is_live else 1
        self._throughput, self._refresh_time = "", -math.inf

    def __enter__(self) -> Self:
        self.print_line(self._title)
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_live:
            self._bar.stop()

    def update(self, step: int, metrics: Mapping[str, float], steps_per_second: float, batch_size: int) -> None:
        minutes, seconds = divmod(round((self._step_count - step) / steps_per_second), 60)
        self._throughput = f"{steps_per_second * batch_size:,.0f} examples/s  {minutes}:{seconds:02} left"
        status, now = f"{_format_metrics(metrics)}  {self._throughput}", time.monotonic()
        if self._is_live and now - self._refresh_time > _REFRESH_INTERVAL_SECONDS:
            self._refresh_time = now
            self._bar.update(self._task, completed=step, description=status, refresh=True)
        elif not self._is_live and now - self._print_time > _LOG_LINE_INTERVAL_SECONDS:
            self.print_line(f"step {step:,}  {status}")

    def end_epoch(self, row: Mapping[str, float], *, is_last: bool) -> None:
        """Under a live bar, which shows the throughput, the line fits 80 columns unless it has a further `monitor`."""
        is_due = is_last or row["epoch"] == 1 or row["epoch"] % self._epoch_stride == 0
        if self._console.quiet or not (is_due or time.monotonic() - self._print_time > _LOG_LINE_INTERVAL_SECONDS):
            return
        values = _format_values(row, "validation_")
        if (monitored := row.get(f"validation_{self._monitor}")) is not None:
            values.setdefault(self._monitor, f"{self._monitor} {monitored:.4g}")
        validation = ", ".join(values.values())
        parts = f"epoch {row['epoch']:.0f}", _format_metrics(row), validation and f"(validation {validation})"
        self.print_line("  ".join(filter(None, (*parts, "" if self._is_live else self._throughput))))

    def print_line(self, line: str) -> None:
        self._print_time = time.monotonic()
        self._console.print(escape_control_characters(line), soft_wrap=True)


def _format_values(metrics: Mapping[str, float], prefix: str = "") -> dict[str, str]:
    specs = {name: spec for name, spec in _METRIC_FORMATS.items() if prefix + name in metrics}
    return {name: format(metrics[prefix + name], spec) for name, spec in specs.items()}


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {text}" for name, text in _format_values(metrics).items())
