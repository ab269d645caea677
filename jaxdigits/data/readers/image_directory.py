"""Reader for a directory of images, either flat or with one subdirectory per class."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxdigits.data.archives import is_hidden_file, translate_read_errors
from jaxdigits.data.images import IMAGE_SUFFIXES, ImageFiles
from jaxdigits.data.labels import parse_labels
from jaxdigits.data.naming_conventions import make_natural_sort_key
from jaxdigits.data.split import Split
from jaxdigits.errors import UserError, format_list, log

_LABELED_FILE_NAME = re.compile(r"([^\W\d_]+)\.\d+\.\w+")  # cat.0.jpg, as in Kaggle's Dogs vs. Cats
_NON_CLASS_NAMES = {"images", "test", "unknown", "unlabeled", "unlabelled"}


def list_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the subdirectories and the files of `directory` in natural sort order, excluding hidden ones."""
    with translate_read_errors(directory), os.scandir(directory) as entries:
        is_directory = {entry.name: entry.is_dir() for entry in entries if not is_hidden_file(entry.name)}
    paths = [directory / name for name in sorted(is_directory, key=make_natural_sort_key)]
    return [path for path in paths if is_directory[path.name]], [path for path in paths if not is_directory[path.name]]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under `directory` recursively. Follows symbolic links, except to `ancestors`."""
    if (resolved := directory.resolve()) not in ancestors:
        subdirectories, files = list_directory(directory)
        yield from files
        for subdirectory in subdirectories:
            yield from walk_files(subdirectory, (*ancestors, resolved))


def has_images(directory: Path) -> bool:
    return any(map(is_image, walk_files(directory)))


def make_image_split(paths: Sequence[Path], labels: Sequence[str] | np.ndarray | None, source: str) -> Split:
    ids = tuple(map(str, paths))
    return Split(ImageFiles(ids), None if labels is None else parse_labels(labels), np.array(ids), source=source)


def read_images(directory: Path) -> Split:
    """List the images of `directory`, labeled by subdirectory, else by file names such as `cat.0.jpg`."""
    subdirectories, files = list_directory(directory)
    class_directories = list(filter(has_images, subdirectories))
    if not class_directories:
        paths = _filter_images(files, directory)
        labels = [match[1] for path in paths if (match := _LABELED_FILE_NAME.fullmatch(path.name))]
        is_labeled = len(labels) == len(paths) and len(set(labels)) > 1
        return make_image_split(paths, labels if is_labeled else None, str(directory))
    classes = [path.name for path in class_directories]
    if top_level := [path.name for path in files if is_image(path)]:
        content = f"class directories ({format_list(classes, 3)}) and top-level images ({format_list(top_level, 3)})"
        hint = "Move each image into a class directory, or pass the image paths."
        raise UserError(f"{directory} has both {content}. {hint}")
    label_by_path = {path: name for name in classes for path in walk_files(directory / name)}
    paths = _filter_images(list(label_by_path), directory)
    is_labeled = len(classes) > 1 or classes[0].lower() not in {*_NON_CLASS_NAMES, directory.name.lower()}
    return make_image_split(paths, [label_by_path[path] for path in paths] if is_labeled else None, str(directory))


def _filter_images(files: list[Path], directory: Path) -> list[Path]:
    if skipped := [path.name for path in files if not is_image(path)]:
        log.warning("Skipped %d files in %s that are not images: %s.", len(skipped), directory, format_list(skipped, 3))
    return list(filter(is_image, files))
