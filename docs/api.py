"""Writes api.md from the public names' signatures and docstrings: python docs/api.py"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import jaxdigits as jd

PAGE = Path(__file__).with_suffix(".md")
HEAD = """<!-- Written by `python docs/api.py`. Edit the docstrings, not this file. -->
# API reference

These are the names under `import jaxdigits as jd`. `jd.RECIPES` holds the [named recipes](recipes.md).
"""
# Each takes the names of the modules that start so, and that no earlier one took.
SECTIONS = {
    "Data": ("data",),
    "Recipes and layers": ("recipes", "layers", "models", "optim", "augmentation"),
    "Training and prediction": ("training.api", "inference", "runs", "distributed", "studies.storage"),
    "Studies": ("studies",),
    "Plots": ("plots",),
    "Results": ("evaluation",),
    "Custom training loops": ("core",),
    "Tools and errors": ("",),
}

Definition = ast.FunctionDef | ast.ClassDef


class Member(NamedTuple):
    name: str
    form: str
    doc: str | None


def public_objects() -> dict[str, Any]:
    objects = {name: getattr(jd, name) for name in jd.__all__}
    objects |= {f"plots.{name}": getattr(jd.plots, name) for name in jd.plots.__all__}
    return {name: value for name, value in objects.items() if callable(value)}


def definition(value: Any) -> Definition:
    """From the source, since annotations print differently from one Python or library version to the next."""
    return ast.parse(inspect.getsource(value)).body[0]


def members(kind: type) -> Iterator[Member]:
    """A class's fields, properties and methods, with those that it inherits from our own classes."""
    is_layer = kind.__module__.startswith("jaxdigits.layers")  # whose methods are for the network to call
    bases = [] if is_layer else [base for base in kind.__mro__[:0:-1] if base.__module__.startswith("jaxdigits")]
    for node, after in pairwise([*(node for each in (*bases, kind) for node in definition(each).body), None]):
        if isinstance(node, ast.AnnAssign) and not re.search(r"ClassVar|repr = False", text := _plain(node)):
            form = re.sub(r"field\(default(_factory)? = (\w+).*", lambda m: m[2] + "()" * bool(m[1]), text)
            yield Member(node.target.id, form, inspect.cleandoc(after.value.value) if _is_text(after) else "")
        elif isinstance(node, ast.FunctionDef) and not is_layer:
            is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
            form = f"{node.name}: {_plain(node.returns)}" if is_property else _signature(node.name, node)
            if not node.name.startswith("_"):
                yield Member(node.name, form, ast.get_docstring(node))


def render() -> str:
    def section(item: tuple[str, Any]) -> int:
        module = item[1].__module__.removeprefix("jaxdigits.")
        return next(i for i, starts in enumerate(SECTIONS.values()) if module.startswith(starts))

    contents, entries = ["| Section | Names |\n| --- | --- |"], []
    for index, items in groupby(sorted(sorted(public_objects().items()), key=section), section):
        title, objects = list(SECTIONS)[index], dict(items)
        names = ", ".join(f"`{name}`" for name in objects)
        contents.append(f"| [{title}](#{title.lower().replace(' ', '-')}) | {names} |")
        entries += [f"## {title}", *(part for item in objects.items() for part in _entry(*item) if part)]
    return "\n\n".join([HEAD.strip(), "\n".join(contents), *entries]) + "\n"


def _entry(name: str, value: Any) -> Iterator[str]:
    node = definition(value)
    calls = [node, *(part for part in node.body if getattr(part, "name", "") == "__init__")]
    yield f"### `{name}`"
    yield from (f"`{_signature(name, call)}`" for call in calls if isinstance(call, ast.FunctionDef))
    for call in calls:
        yield _markdown(ast.get_docstring(call) or "")
    if isinstance(node, ast.ClassDef):
        told = re.findall(r"^    (\w+): ", ast.get_docstring(node) or "", re.MULTILINE)
        latest = {member.name: member for member in members(value) if member.name not in told}
        yield "\n".join(_item(form, doc) for name, form, doc in latest.values() if not name.startswith("_"))


def _signature(name: str, node: ast.FunctionDef) -> str:
    arguments = re.sub(r"^(self|cls)(, )?", "", _plain(node.args))
    return f"{name}({arguments})" + ("" if node.name == "__init__" else f" -> {_plain(node.returns)}")


def _plain(node: ast.AST) -> str:
    """Without the quotes around annotations, and with spaces before defaults."""
    return re.sub(r"(?<=\S)=", " = ", re.sub(r"(^|: )'([^']+)'", r"\1\2", ast.unparse(node)))


def _markdown(doc: str) -> str:
    """Turns an indented list of arguments or attributes into bullets, and fences examples."""

    def bullets(section: re.Match[str]) -> str:
        items = re.findall(r"^(\S.*?): (.*(?:\n .*)*)", textwrap.dedent(section[1]), re.MULTILINE)
        return "\n".join(_item(*item) for item in items)

    doc = re.sub(r"^>>> .+(?:\n.+)*", r"```pycon\n\g<0>\n```", doc, flags=re.MULTILINE)
    return re.sub(r"^(?:Args|Attributes):\n((?: +.+(?:\n(?= ))?)+)", bullets, doc, flags=re.MULTILINE)


def _item(form: str, doc: str | None) -> str:
    return f"- `{form}`" + (f": {' '.join(doc.split())}" if doc else "")


def _is_text(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
