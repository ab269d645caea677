import io
import json
import struct
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from jaxdigits.data import load_data
from jaxdigits.errors import UserError
from jaxdigits.preprocessing.input_spec import InputSpec, prepare_inputs

tfds = pytest.importorskip("tensorflow_datasets")
tf_example_pb2 = pytest.importorskip("tensorflow_datasets.core.example_parser").tf_example_pb2

CLASS_NAMES = [f"digit {number}" for number in range(10)]


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    return tmp_path


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def serialize_example(pixels, label):
    example = tf_example_pb2.Example()
    example.features.feature["image"].bytes_list.value.append(encode_png(pixels))
    example.features.feature["label"].int64_list.value.append(label)
    example.features.feature["parity"].int64_list.value.append(label % 2)
    return example.SerializeToString()


def write_tfrecord(path, records):
    Path(path).write_bytes(b"".join(struct.pack("<QI", len(data), 0) + data + bytes(4) for data in records))


def write_dataset(data_dir, splits, file_format="tfrecord", shape=(28, 28, 1), dataset_name="local"):
    """Write a prepared dataset in the TFDS layout. The writer of TFDS itself needs TensorFlow."""
    directory = data_dir / dataset_name / "1.0.0"
    directory.mkdir(parents=True)
    features = {"image": tfds.features.Image(shape=shape), "label": tfds.features.ClassLabel(names=CLASS_NAMES)}
    features["parity"] = tfds.features.ClassLabel(names=["even", "odd"])
    tfds.features.FeaturesDict(features).save_config(str(directory))
    for name, (x, y) in splits.items():
        path, records = (
            directory / f"{dataset_name}-{name}.{file_format}-00000-of-00001",
            list(map(serialize_example, x, y)),
        )
        if file_format == "tfrecord":
            write_tfrecord(path, records)
        else:
            writer = pytest.importorskip("array_record.python.array_record_module").ArrayRecordWriter(
                str(path), "group_size:1"
            )
            for data in records:
                writer.write(data)
            writer.close()
    shards = [{"name": name, "shardLengths": [len(x)], "numBytes": 1} for name, (x, _) in splits.items()]
    info = {"name": dataset_name, "version": "1.0.0", "fileFormat": file_format, "splits": shards}
    (directory / "dataset_info.json").write_text(json.dumps(info))
    return path


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_read_tfds_does_not_import_tensorflow(data_dir, digits, file_format):
    x, y = digits
    write_dataset(data_dir, {"train": (x, y), "test": (x[:2], [-1, -1])}, file_format)
    had_tensorflow = "tensorflow" in sys.modules
    for _ in range(2):  # the second time from the cache
        train, test = load_data("tfds:local").splits.values()
        np.testing.assert_array_equal(train.x[..., 0], x)
        assert train.y.tolist() == [CLASS_NAMES[label] for label in y]
        assert (len(test), test.y) == (2, None)
    assert ("tensorflow" in sys.modules) == had_tensorflow


def test_read_tfds_decodes_mixed_sizes_lazily(data_dir):
    images = [np.full((side, side, 3), side, np.uint8) for side in (5, 9)]
    write_dataset(data_dir, {"train": (images, [0, 1])}, shape=(None, None, 3))
    x = prepare_inputs(load_data("tfds:local:1.0.0").splits["all"], InputSpec((2, 2, 3)))
    assert x.reshape(2, -1).tolist() == [[5] * 12, [9] * 12]


def test_read_tfds_reports_truncated_shard(data_dir, digits):
    shard = write_dataset(data_dir, {"train": digits}, "tfrecord")
    shard.write_bytes(shard.read_bytes()[:-20])
    with pytest.raises(UserError, match=f"{shard.name} is truncated"):
        load_data("tfds:local")


@pytest.mark.parametrize(
    ("name", "message"),
    [("kmnist", r"'\.\[tensorflow\]'"), ("cifar_10", "Did you mean 'tfds:cifar10'"), ("hub:mnist", "not a TFDS")],
)
def test_read_tfds_suggests_fix_for_unprepared_dataset(monkeypatch, name, message):
    monkeypatch.setattr(
        "jaxdigits.data.readers.tfds._import_tensorflow", Mock(side_effect=ImportError("not installed"))
    )
    with pytest.raises(UserError, match=message):
        load_data(f"tfds:{name}")


def test_read_tfds_prepares_dataset_on_first_use(monkeypatch, data_dir, digits, capsys):
    class GeneratedDigits(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(28, 28, 1)),
                "label": tfds.features.ClassLabel(num_classes=10),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
            )

        def _split_generators(self, downloader):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for row, (pixels, label) in enumerate(zip(*digits, strict=True)):
                yield row, {"image": io.BytesIO(encode_png(pixels)), "label": int(label)}

    def write_examples(path, examples):
        write_tfrecord(path, (data for _, data in examples))

    # With encoded images, only the TFRecord writer needs TensorFlow.
    monkeypatch.setattr(tfds.core.file_adapters.TfRecordFileAdapter, "write_examples", write_examples)
    gcs_utils = tfds.core.utils.gcs_utils
    monkeypatch.setattr(gcs_utils, "exists", Mock(return_value=False))  # every bucket lookup starts here
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", False)
    monkeypatch.setattr("jaxdigits.data.readers.tfds._import_tensorflow", Mock())
    split = load_data("tfds:generated_digits").splits["all"]
    np.testing.assert_array_equal(split.x[..., 0], digits[0])
    assert split.y.tolist() == digits[1].tolist()
    assert list(data_dir.rglob("*.tfrecord-*"))
    assert not gcs_utils.exists.called
    assert gcs_utils._is_gcs_disabled is False
    assert not capsys.readouterr().out


def test_read_tfds_transposes_emnist(data_dir, digits):
    x, y = digits
    write_dataset(data_dir, {"train": (x.swapaxes(1, 2), y)}, dataset_name="emnist")
    np.testing.assert_array_equal(load_data("tfds:emnist:1.0.0").splits["all"].x[..., 0], x)


def test_read_tfds_drops_only_unlabeled_examples(data_dir, digits, caplog):
    x = digits[0][:4]
    write_dataset(data_dir, {"train": (x, [3, -1, 5, 7])})
    split = load_data("tfds:local").splits["all"]
    np.testing.assert_array_equal(split.x[..., 0], x[[0, 2, 3]])
    assert (split.y.tolist(), split.ids.tolist()) == (["digit 3", "digit 5", "digit 7"], ["1", "3", "4"])
    assert "1 of the 4 examples" in caplog.text


def test_read_tfds_selects_label_feature_by_target(data_dir, digits):
    write_dataset(data_dir, {"train": (digits[0][:2], [3, 4])})
    assert load_data("tfds:local").splits["all"].y.tolist() == ["digit 3", "digit 4"]
    split = load_data("tfds:local", target="parity").splits["all"]
    assert (split.y.tolist(), split.target) == (["odd", "even"], "parity")
    with pytest.raises(UserError, match=r"target='size' .*'label', 'parity'"):
        load_data("tfds:local", target="size")


def test_read_tfds_maps_split_synonyms(data_dir, digits, caplog):
    sizes = {"train": 5, "val": 4, "test": 3, "test_hard": 2}
    write_dataset(data_dir, {name: (digits[0][:size], digits[1][:size]) for name, size in sizes.items()})
    actual = {name: len(split) for name, split in load_data("tfds:local").splits.items()}
    assert actual == {"train": 5, "validation": 4, "test": 3}
    assert "'test_hard'" in caplog.text


def test_read_tfds_rebuilds_zeroed_cache(data_dir, digits, cache_directory):
    write_dataset(data_dir, {"train": digits})
    load_data("tfds:local")
    (path,) = cache_directory.rglob("images.npy")
    np.save(path, np.zeros_like(np.load(path)))
    np.testing.assert_array_equal(load_data("tfds:local").splits["all"].x[..., 0], digits[0])
