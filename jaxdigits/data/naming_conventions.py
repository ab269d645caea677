"""Naming conventions of files, directories and columns, and the syntax of table cells."""

import re
import unicodedata

NUMBER_PATTERN = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
PIXEL_NAME = re.compile(r"(?:pixel|pix|px)[-.]?(\d+)|(\d+)x(\d+)")
MISSING_PATTERN = r"(|\?|NA|N/A|n/a|NaN|nan|NULL|null|#[A-Z/0]+[!?]?)"

INPUT_TOKENS = frozenset({"x", "image", "images", "imgs", "inputs", "features"})
LABEL_TOKENS = frozenset({"y", "label", "labels", "target", "targets"})
_SPLIT_TOKENS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "test1", "t10k"},
}


def tokenize_name(name: str) -> list[str]:
    """Split `name` at punctuation and camel case: `sampleSubmission.csv` becomes sample, submission, csv."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def infer_split_name(name: str) -> str | None:
    """Return the split that a file or directory `name` refers to, or None unless there is exactly one."""
    tokens = set(tokenize_name(name))
    matches = [split_name for split_name, synonyms in _SPLIT_TOKENS.items() if tokens & synonyms]
    return matches[0] if len(matches) == 1 else None


def normalize_column_name(name: str) -> str:
    """Return a key that is equal for `Petal Width`, `petal_width` and `PETALWIDTH`."""
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name).casefold())


def is_id_name(name: str) -> bool:
    return normalize_column_name(name) in ("id", "imageid", "rowid", "index", "filename", "#")


def get_file_name(path: str) -> str:
    """Return the last component of a POSIX or Windows `path`."""
    return path.strip().replace("\\", "/").rpartition("/")[2]


def has_id_suffix(name: str) -> bool:
    """Match ids such as `PassengerId`, but also features such as `shop_id`."""
    return tokenize_name(name)[-1:] in (["id"], ["index"])


def make_natural_sort_key(name: str) -> list[str | int]:
    """Return a key that sorts `2.png` before `10.png`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]
