"""The Markdown pages of the repository, and their code blocks."""

import re
from pathlib import Path
from typing import NamedTuple

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])

_CODE_BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


class CodeBlock(NamedTuple):
    language: str
    code: str
    line_offset: int  # the number of lines in the page before the code
    is_runnable: bool


def read_code_blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        CodeBlock(match[2], match[3], text.count("\n", 0, match.start(3)), not match[1])
        for match in _CODE_BLOCK.finditer(text)
    ]
