"""Reader for the image classification datasets of TFDS. Only preparing a dataset requires TensorFlow."""

import difflib
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from jaxdigits.data.checksums import has_valid_checksum, write_checksum
from jaxdigits.data.chunking import save_rows
from jaxdigits.data.dataset import SPLIT_NAMES, Dataset, make_split
from jaxdigits.data.labels import parse_labels
from jaxdigits.data.naming_conventions import infer_split_name, normalize_column_name
from jaxdigits.data.readers.image_directory import make_image_split
from jaxdigits.data.split import Split, TargetNotFoundError
from jaxdigits.errors import UserError, format_list, log
from jaxdigits.utils.filesystem import get_cache_directory, write_atomically
from jaxdigits.utils.optional_dependencies import format_install_hint

_TFDS_NAME = re.compile(r"(\w+)(/[\w.-]+)?(:[\d.*]+)?")  # no namespaces: TFDS looks those up in cloud storage


def read_tfds(name: str, target: str | None = None) -> Dataset:
    """Read `NAME[/CONFIG][:VERSION]` from `TFDS_DATA_DIR`, else `~/tensorflow_datasets`, preparing it if necessary.

    `target` names the `ClassLabel` feature to predict. It defaults to the dataset's supervised label.
    """
    if not _TFDS_NAME.fullmatch(name):
        raise UserError(f"'tfds:{name}' is not a TFDS name. Write tfds:NAME, tfds:NAME/CONFIG or tfds:NAME:1.0.0.")
    try:
        builder = _load_builder(name, target)
        splits = _match_splits(list(builder.info.splits))
        if unused := [split for split in builder.info.splits if split not in splits.values()]:
            log.warning("Ignoring the splits %s of tfds:%s.", format_list(unused), name)
        if builder.info.name == "emnist":
            log.warning("EMNIST stores its images transposed, so those of tfds:%s are transposed back.", name)
        loaded = {role: _read_split(builder, key, target, f"tfds:{name} ({key})") for role, key in splits.items()}
        return Dataset.from_splits(loaded)
    except UserError:
        raise
    except Exception as error:  # TFDS propagates the exceptions of its downloaders, parsers and decoders
        hint = "If its files are corrupt, delete them and prepare it again."
        offline_hint = "Preparing needs the network; the bundled 'mnist-sample' does not."
        raise UserError(f"Cannot read tfds:{name}: {str(error).strip()[:300]} {hint} {offline_hint}") from error


def _import_tfds() -> Any:
    try:
        return import_module("tensorflow_datasets")
    except ImportError as error:
        hint = "Run: pip install tensorflow-datasets importlib-resources"
        if sys.version_info >= (3, 15):
            hint = "jaxdigits installs it only on Python 3.14 and older, as array-record had no newer build at release."
        message = f"A tfds: source needs tensorflow-datasets, which cannot be imported ({error})."
        raise UserError(f"{message} {hint}") from None


@contextmanager
def _disable_gcs_lookups() -> Iterator[None]:
    """Stop new builders from reading TFDS's public bucket, which blocks when offline. TFDS has no public option."""
    from tensorflow_datasets.core.utils import gcs_utils

    previous, gcs_utils._is_gcs_disabled = gcs_utils._is_gcs_disabled, True
    try:
        yield
    finally:
        gcs_utils._is_gcs_disabled = previous


def _load_builder(name: str, target: str | None) -> Any:
    """Return the builder of a prepared dataset. A new one gets TFDS's default format, which `tfds.load` reads."""
    tfds = _import_tfds()
    from tensorflow_datasets.core import read_only_builder, registered

    data_dir = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    try:
        return read_only_builder.builder_from_files(name, data_dir=data_dir)
    except registered.DatasetNotFoundError:
        builder_names, bare_name = tfds.list_builders(with_community_datasets=False), re.split("[/:]", name)[0]
    if bare_name not in builder_names:
        matches = difflib.get_close_matches(bare_name, builder_names, n=1)
        hint = f" Did you mean 'tfds:{matches[0]}'?" if matches else ""
        raise UserError(f"tfds:{name} is neither prepared in {data_dir} nor in the TFDS catalog.{hint}")
    try:
        _import_tensorflow()  # TFDS would import it only after the download
    except Exception as error:  # a build for another NumPy version raises AttributeError
        hint = f"Set TFDS_DATA_DIR to a prepared copy, or install the extra. {format_install_hint('tensorflow')}"
        message = f"tfds:{name} is not prepared in {data_dir}, and preparing it needs TensorFlow ({error})."
        raise UserError(f"{message} {hint}") from error
    with _disable_gcs_lookups(), redirect_stdout(sys.stderr):  # stdout is for results
        builder = tfds.builder(name, data_dir=data_dir, try_gcs=False)
        _select_features(builder.info, target)  # validates before the download
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder


def _import_tensorflow() -> None:
    import_module("tensorflow")


def _match_splits(names: list[str]) -> dict[str, str]:
    """Map each of `SPLIT_NAMES` to the TFDS split of that name, else to its only synonym, such as `val`."""
    matches = {}
    for role in SPLIT_NAMES:
        candidates = [role] if role in names else [name for name in names if infer_split_name(name) == role]
        if len(candidates) == 1:
            matches[role] = candidates[0]
    return matches or {"all": names[0]}


def _select_features(info: Any, target: str | None) -> tuple[str, str]:
    """Return the keys of the image feature and the label feature."""
    features, preferred = _import_tfds().features, (*(info.supervised_keys or ()), "image", "label")
    keys = sorted(info.features, key=lambda key: key not in preferred)
    image_keys = [key for key in keys if isinstance(info.features[key], features.Image)]
    label_keys = [key for key in keys if isinstance(info.features[key], features.ClassLabel)]
    if not (image_keys and label_keys):
        names = format_list(keys)
        raise UserError(f"tfds:{info.name} is not an image classification dataset: its features are {names}.")
    target_key = normalize_column_name(str(target))
    matches = [key for key in label_keys if target is None or normalize_column_name(key) == target_key]
    if not matches:
        labels = format_list(label_keys)
        raise TargetNotFoundError(f"target={target!r} is not one of the labels of tfds:{info.name}: {labels}.")
    return image_keys[0], matches[0]


def _read_split(builder: Any, split_name: str, target: str | None, source: str) -> Split:
    """Read a split through the cache: as an array if the images have a fixed shape, else as image files."""
    image_key, label_key = _select_features(builder.info, target)
    directory = _cache_split(builder, split_name, image_key, label_key)
    indices = np.load(directory / "labels.npy")
    is_labeled = indices >= 0  # TFDS marks a withheld label with -1
    y = parse_labels(builder.info.features[label_key].names)[indices] if is_labeled.any() else None
    if None in builder.info.features[image_key].shape:
        split = make_image_split([directory / str(index) for index in range(len(indices))], y, source)
    else:
        x = np.load(directory / "images.npy", mmap_mode="r")
        split = make_split(x.swapaxes(1, 2) if builder.info.name == "emnist" else x, y, source)
    if y is not None and not is_labeled.all():
        log.warning("Dropping %d of the %d examples of %s, whose label is -1.", (~is_labeled).sum(), len(y), source)
        ids = np.arange(1, len(y) + 1).astype(str) if split.ids is None else split.ids
        split = replace(split, ids=ids).take(is_labeled)
    return replace(split, target=None if target is None else label_key)


def _cache_split(builder: Any, split_name: str, image_key: str, label_key: str) -> Path:
    """Return a cache directory with `labels.npy`, and either `images.npy` or one encoded file per example."""
    image, split_info = builder.info.features[image_key], builder.info.splits[split_name]
    shards, example_count = [Path(path) for path in split_info.filepaths], split_info.num_examples
    key = repr([label_key, *((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in shards)])
    directory = get_cache_directory("tfds") / xxhash.xxh3_128_hexdigest(key.encode())
    if has_valid_checksum(directory):
        return directory
    label_indices = []

    def read_encoded_images() -> Iterator[bytes]:
        decoders = {image_key: _import_tfds().decode.SkipDecoding()}
        for _, record in zip(range(example_count), _iter_records(builder, split_name, shards), strict=True):
            example = builder.info.features.deserialize_example_np(record, decoders=decoders)
            label_indices.append(int(example[label_key]))
            yield example[image_key]

    if None in image.shape:
        directory.mkdir(parents=True, exist_ok=True)
        for index, data in enumerate(read_encoded_images()):
            (directory / str(index)).write_bytes(data)
    else:
        pixels = (_decode_image(data, image.shape) for data in read_encoded_images())
        save_rows(directory / "images.npy", pixels, (example_count, *image.shape), image.np_dtype)
    with write_atomically(directory / "labels.npy") as temporary_path:
        np.save(temporary_path, label_indices)
    write_checksum(directory)
    return directory


def _iter_records(builder: Any, split: str, shards: list[Path]) -> Iterator[bytes]:
    if ".tfrecord" not in shards[0].name:
        raw = _import_tfds().decode.DeserializeMethod.RAW_BYTES
        yield from builder.as_data_source(split, deserialize_method=raw)
        return
    # TFDS needs TensorFlow for its default format, which is a sequence of: length, CRC, record, CRC.
    for path in shards:
        with path.open("rb") as file:
            while header := file.read(12):
                length = int.from_bytes(header[:8], "little")
                if file.tell() + length + 4 > path.stat().st_size:
                    raise EOFError(f"{path} is truncated.")
                yield file.read(length + 4)[:length]


def _decode_image(data: bytes, shape: tuple[int, ...]) -> np.ndarray:
    from PIL import Image

    image = Image.open(io.BytesIO(data))
    mode = image.mode if image.mode.startswith("I") else ("L", "LA", "RGB", "RGBA")[shape[-1] - 1]
    return np.asarray(image.convert(mode)).reshape(shape)
