"""Inferring the layout of a data directory: per-split files or subdirectories, class directories, or a single file."""

from dataclasses import replace
from pathlib import Path

from jaxdigits.data.archives import extract_archive, get_decompressed_name, is_compressed
from jaxdigits.data.dataset import Dataset
from jaxdigits.data.images import ImageFiles
from jaxdigits.data.naming_conventions import infer_split_name, tokenize_name
from jaxdigits.data.readers import registry
from jaxdigits.data.readers.image_directory import has_images, is_image, list_directory, read_images, walk_files
from jaxdigits.data.readers.registry import ReadOptions, find_format
from jaxdigits.data.split import Split
from jaxdigits.errors import UserError, format_list


def read_path(path: Path, options: ReadOptions) -> Dataset:
    """Read a file, a directory or a zip archive."""
    if path.is_dir():
        return _read_directory(path, options)
    if _needs_extraction(path):
        depth = options.archive_depth
        return _read_directory(extract_archive(path, depth), replace(options, archive_depth=depth + 1))
    return registry.read_file(path, options)


def _read_directory(directory: Path, options: ReadOptions) -> Dataset:
    subdirectories, files = list_directory(directory)
    sample_submissions = list(filter(_is_sample_submission, files))
    data_files = _select_data_files([path for path in files if path not in sample_submissions])
    image_count = sum(map(is_image, files))
    archives = [path for path in files if path.suffix.lower() == ".zip" and not find_format(path.name)]

    if paths := _find_split_files(data_files) | _index_by_split(archives) | _find_split_directories(subdirectories):
        splits = {name: _read_split(name, path, data_files, options) for name, path in paths.items()}
    elif len(subdirectories) == 1 and not data_files and not image_count and _is_wrapper_directory(subdirectories[0]):
        return _read_directory(subdirectories[0], options)
    elif sum(map(has_images, subdirectories)) + image_count > len(data_files):  # outweighs a stray table or plot
        splits = {"all": read_images(directory)}
    elif len(data_files) == 1:
        splits = read_path(data_files[0], options).splits
    elif data_files:
        raise _make_ambiguity_error(data_files, "data files")
    else:
        raise UserError(f"Found no data in {directory}. The supported formats are {registry.describe_formats()}.")
    return Dataset.from_splits(splits, next(iter(sample_submissions), None))


def _select_data_files(files: list[Path]) -> list[Path]:
    """Exclude unknown formats, images, label arrays, and compressed copies of other `files`."""
    names = {path.name for path in files}
    candidates = [path for path in files if find_format(path.name) not in (None, registry.IMAGE_FORMAT)]
    candidates = [path for path in candidates if not registry.is_label_file(path.name)]
    return [path for path in candidates if not (is_compressed(path) and path.stem in names)]


def _find_split_directories(subdirectories: list[Path]) -> dict[str, Path]:
    named = [path for path in subdirectories if infer_split_name(path.name)]
    matches = [path for path in named if any(find_format(file.name) for file in walk_files(path))]
    others = [path for path in subdirectories if path not in matches]
    if len(matches) == 1 and not list_directory(matches[0])[0] and any(map(has_images, others)):
        return {}  # next to `bus` and `car`, `train` is a class
    return _index_by_split(matches)


def _find_split_files(data_files: list[Path]) -> dict[str, Path]:
    """Return the per-split files of the first registered format that has any."""
    for file_format in registry.FORMATS:
        if paths := _index_by_split([path for path in data_files if find_format(path.name) is file_format]):
            return paths
    return {}


def _index_by_split(paths: list[Path]) -> dict[str, Path]:
    """Map split names to those `paths` that are named after a split."""
    path_by_split: dict[str, Path] = {}
    for path in paths:
        if (name := infer_split_name(path.name)) and path_by_split.setdefault(name, path) != path:
            raise _make_ambiguity_error([path_by_split[name], path], f"candidates for the {name} split")
    return path_by_split


def _read_split(name: str, path: Path, data_files: list[Path], options: ReadOptions) -> Split:
    """Read the split `name`. Unlabeled images are labeled from `train.csv`, `train_labels.csv` or `labels.csv`."""
    splits = read_path(path, replace(options, target_optional=name == "test")).splits
    if len(splits) > 1:
        raise UserError(f"{path} is named after one split, but contains {', '.join(splits)}. Pass it directly.")
    split = splits["all"]
    if split.y is not None or not isinstance(split.x, ImageFiles):
        return split
    for file in data_files:
        file_split = infer_split_name(file.name) or ("train" if "labels" in tokenize_name(file.name) else None)
        if file_split == name and isinstance(table_format := find_format(file.name), registry.TableFormat):
            join_image_labels = registry.import_tabular().join_image_labels
            return join_image_labels(split, table_format.read(file), options.target, warn_if_unlabeled=name != "test")
    return split


def _is_wrapper_directory(directory: Path) -> bool:
    """Return whether a sole subdirectory is the dataset root, as after unzipping, and not the only class."""
    subdirectories, files = list_directory(directory)
    return bool(subdirectories) or not any(map(is_image, files))


def _is_sample_submission(path: Path) -> bool:
    tokens = set(tokenize_name(path.name))
    has_name = {"sample", "submission"} <= tokens or "samplesubmission" in tokens
    return has_name and find_format(path.name) is registry.CSV_FORMAT


def _needs_extraction(path: Path) -> bool:
    """Match zip archives, except those of a single file whose format is read directly from the archive."""
    if path.suffix.lower() != ".zip":
        return False
    name = get_decompressed_name(path)
    file_format = find_format(name)
    return name == path.name or is_compressed(Path(name)) or bool(file_format and not file_format.reads_compressed)


def _make_ambiguity_error(paths: list[Path], description: str) -> UserError:
    names = format_list([path.name for path in paths])
    return UserError(f"{paths[0].parent} has several {description}: {names}. Pass one of them.")
