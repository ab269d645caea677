import ast

import pytest

from docs import api


def render_entry(name):
    return "\n".join(api.render_entry(name, api.get_public_objects()[name]))


def test_reference_is_current():
    assert api.OUTPUT_PATH.read_text(encoding="utf-8") == api.render_reference(), "Run: ./dev python docs/api.py"


def test_public_functions_classes_and_methods_have_docstrings():
    objects = api.get_public_objects()
    missing = [name for name, value in objects.items() if not ast.get_docstring(api.parse_definition(value))]
    for name, value in objects.items():
        members = api.list_members(value) if isinstance(value, type) else []
        missing += [f"{name}.{member.name}" for member in members if member.is_method and not member.docstring]
    assert missing == []


def test_render_docstring_converts_google_sections():
    docstring = (
        "Add.\n\nArgs:\n    a: First\n        term.\n    **b: Others.\n\n"
        "Returns:\n    The\n    sum.\n\nRaises:\n    UserError: On overflow."
    )
    assert api.render_docstring(docstring) == (
        "Add.\n\n**Args:**\n\n- `a`: First term.\n- `**b`: Others.\n\n"
        "**Returns:** The sum.\n\n**Raises:**\n\n- `UserError`: On overflow."
    )


def test_render_entry_joins_attribute_declaration_and_description():
    assert "- `bias: bool = True`: Whether to add a bias." in render_entry("Conv")


def test_render_entry_hides_fields_without_repr():
    assert "`steps: int" in render_entry("Run")
    assert "epoch_log" not in render_entry("Run")


@pytest.mark.parametrize("method", ["init_params", "__call__"])
def test_render_entry_shows_layer_methods_on_base_class_only(method):
    assert method in render_entry("Layer")
    assert method not in render_entry("Conv")
