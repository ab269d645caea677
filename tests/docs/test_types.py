import subprocess
import sys

from tests.docs.pages import PAGES, REPOSITORY_ROOT, read_code_blocks

# The examples have no annotations, but the bodies of their functions are checked.
MODULE_HEADER = ["# mypy: allow-untyped-defs, check-untyped-defs", "import jaxdigits as jd"]


def build_module_source(page):
    """Return the Python blocks of `page` as one module, in which they keep their line numbers."""
    lines = [*MODULE_HEADER]
    for block in read_code_blocks(page):
        if block.language == "python":
            lines += [""] * (block.line_offset - len(lines)) + block.code.splitlines()
    return "\n".join(lines) + "\n"


def test_examples_pass_mypy(tmp_path):
    for page in PAGES:
        (tmp_path / f"{page.stem.replace('-', '_')}_md.py").write_text(build_module_source(page), encoding="utf-8")
    # The repository root has mypy's configuration and cache.
    command = [sys.executable, "-m", "mypy", tmp_path]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
