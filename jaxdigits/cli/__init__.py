"""The command line: it parses arguments, calls the public API and prints. JAX is imported only when a command runs."""

import logging
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

import jaxdigits as jd
from jaxdigits.cli import bench, evaluate, export, info, output, predict, report, study, train
from jaxdigits.errors import UserError, log
from jaxdigits.utils.signals import exit_on_interrupt

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
# Typer names each command after its function.
_RUN_COMMANDS = train.train, evaluate.evaluate, predict.predict, report.report, bench.bench, export.export
for command in (*_RUN_COMMANDS, study.study, study.compare, info.inspect, info.summary, info.recipes, info.devices):
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"jaxdigits {jd.__version__}")
        raise typer.Exit


# Flush while Typer still handles errors: it exits quietly on a broken pipe.
@app.callback(result_callback=lambda *_, **__: sys.stdout.flush())
def _configure_output(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    """Train image classifiers and small tabular models on JAX."""
    context.with_resource(redirect_stdout(output.prepare_stdout(writes_csv=context.invoked_subcommand == "predict")))


def main() -> None:
    """Run the command in `sys.argv`. A `UserError` exits with status 2 and no traceback."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("Note: %(message)s"))
    log.addHandler(handler)
    log.propagate = False
    try:
        with exit_on_interrupt():
            app(prog_name="jaxdigits")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
