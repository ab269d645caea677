import re
from collections import Counter

from tests.docs.pages import REPOSITORY_ROOT


def read_prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{index}" if index else name for name, count in counts.items() for index in range(count)}


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", read_prose(page)))
    assert [link for link in links if not is_valid_link(page, link)] == []


def test_mentioned_source_paths_exist(page):
    text = page.read_text(encoding="utf-8")
    paths = re.findall(r"\bexperiments/[\w/]+\.\w+", text) + re.findall(r"`((?:\w+/)+\w+\.py)`", text)
    paths += [module.replace(".", "/") + ".py" for module in re.findall(r"-m (experiments[\w.]+)", text)]
    roots = REPOSITORY_ROOT, REPOSITORY_ROOT / "jaxdigits"
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
