"""Importing optional dependencies."""

import sys
from importlib import import_module
from types import ModuleType

from jaxdigits.errors import UserError


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise a `UserError` that says how to install it with the jaxdigits extra `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        if module == "onnxruntime" and sys.version_info >= (3, 15):  # excluded by a marker in pyproject.toml
            raise UserError(
                "This needs onnxruntime, which jaxdigits does not install on Python 3.15 or later, because "
                "onnxruntime had no build for it when jaxdigits was released. Use Python 3.12 to 3.14."
            ) from None
        raise UserError(f"This needs the extra '{extra}' ({error}). {format_install_hint(extra)}") from None


def format_install_hint(extra: str) -> str:
    return f"In a clone of jaxdigits, run: pip install '.[{extra}]'"
