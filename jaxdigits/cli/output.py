"""Printing a command's result, on a stdout that accepts any text and sends no control sequence to the terminal."""

import io
import json
import re
import shutil
import sys
import textwrap
from typing import Any, TextIO, cast

from jaxdigits.errors import escape_control_characters

_ANSI_STYLE = re.compile(r"\x1b\[[0-9;]*m")


def print_result(as_json: bool, record: dict[str, Any], *texts: object) -> None:
    """Print `record` as JSON, or else each of `texts`. In a terminal, long lines wrap between words."""
    if as_json:
        return print(json.dumps(record, indent=2, allow_nan=False))
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    wrapper = textwrap.TextWrapper(width, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    return print("\n".join(wrapper.fill(line) for text in texts if text for line in str(text).split("\n")))


class _EscapingStream:
    """Drops ANSI styles, and escapes other control characters and those that the encoding of `stream` lacks."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        escaped = escape_control_characters(_ANSI_STYLE.sub("", text))
        self._stream.write(escaped.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def prepare_stdout(*, writes_csv: bool) -> TextIO:
    """Return the stream for a command's results. Redirected CSV is data, so it is unescaped UTF-8, as in a file."""
    if not writes_csv or sys.stdout.isatty():
        return cast(TextIO, _EscapingStream(sys.stdout))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    return sys.stdout
