"""The `report` command."""

from typing import Annotated

from typer import Option

import jaxdigits as jd
from jaxdigits.cli import options, output


def report(
    run: options.Run,
    data: Annotated[str | None, Option(help="The training data, if it has moved.")] = None,
    out: Annotated[str | None, Option(metavar="PATH", help="The file to write. Defaults to RUN/report.html.")] = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Write a self-contained HTML report of a run or a study."""
    path = str(jd.report(jd.load(run), options.resolve_data(data, keys), out=out))
    output.print_result(as_json, {"path": path}, path)
