"""`UserError`, the logger for warnings, and helpers that format their messages."""

import difflib
import logging
import re
from collections.abc import Collection
from itertools import islice

# C0 and C1 controls except tab and newline, and Unicode's bidirectional overrides and isolates.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Replace each character that a terminal would interpret, except tab and newline, with its Python escape."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def _escape_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escape_control_characters(record.getMessage()), ()
    return True


log = logging.getLogger("jaxdigits")
log.addFilter(_escape_log_record)


class UserError(ValueError):
    """Invalid input. The message names the file, row or key that is invalid, and how to fix it."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


def format_list(items: Collection[object], max_count: int = 12) -> str:
    """Format the first `max_count` of `items`, followed by the number of the others."""
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(map(repr, islice(items, max_count))) + suffix


def make_unknown_name_error(kind: str, name: str, valid_names: Collection[str]) -> UserError:
    """Return the error for a `name` that is not in `valid_names`, with the closest match as a suggestion."""
    matches = difflib.get_close_matches(name, valid_names, n=1)
    hint = f" Did you mean '{matches[0]}'?" if matches else ""
    choices = "" if matches and len(valid_names) > 30 else f" Choose from: {', '.join(valid_names)}."
    return UserError(f"Unknown {kind} '{name}'.{hint}{choices}")
