"""Running the command line in the test's own process."""

import io
import json
import shlex
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from jaxdigits.cli import main
from jaxdigits.errors import log


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_command(arguments, *, encoding="utf-8", is_terminal=False):
    """Run `jaxdigits` with a string of `arguments`. An uncaught exception, a traceback for the user, propagates."""
    stdout, stderr = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True), io.StringIO()
    stdout.isatty = lambda: is_terminal
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), redirect_stderr(stderr):
        patch.setattr(sys, "argv", ["jaxdigits", *shlex.split(arguments)])
        patch.setattr(log, "handlers", [])
        patch.setattr(log, "propagate", True)
        with pytest.raises(SystemExit) as exit_info:
            main()
    return CommandResult(exit_info.value.code, stdout.buffer.getvalue().decode(), stderr.getvalue())


def get_output(arguments, **options):
    """Return the stdout of a command that must succeed, parsed if it has --json."""
    result = run_command(arguments, **options)
    assert result.status == 0, result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout
