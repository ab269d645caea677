import json
import sys

import pytest

from jaxdigits import UserError
from jaxdigits.utils.optional_dependencies import import_optional


def test_import_optional_names_extra_of_missing_module():
    assert import_optional("json", "export") is json
    with pytest.raises(UserError, match=r"no_such_library.*pip install '\.\[export\]'"):
        import_optional("no_such_library", "export")


@pytest.mark.parametrize(
    ("module", "extra", "minor_version", "expected"),
    [
        ("onnxruntime", "export", 14, r"pip install '\.\[export\]'$"),
        ("onnxruntime", "export", 15, r"onnxruntime had no build.*Use Python 3\.12 to 3\.14\.$"),
        ("onnx", "export", 15, r"pip install '\.\[export\]'$"),
    ],
)
def test_import_optional_advises_pip_only_where_it_installs_the_module(
    module, extra, minor_version, expected, monkeypatch
):
    with pytest.raises(UserError, match=expected), monkeypatch.context() as patch:
        patch.setitem(sys.modules, module, None)
        patch.setattr(sys, "version_info", (3, minor_version, 0))
        import_optional(module, extra)
