import errno
import io
import os
import struct
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits.training.callbacks import open_tensorboard
from tests.support.training import fit

POINTS = np.random.default_rng(0).normal(size=(400, 2)).astype("f4")
QUADRANTS = (POINTS > 0) @ [1, 2]
MLP = jd.Recipe(model=(jd.Dense(8),), optimizer=jd.Optimizer(learning_rate=0.03), batch_size=30, epochs=4)

fit_mlp = partial(fit, MLP, jd.Dataset(POINTS, QUADRANTS))


def test_callback_returning_true_finishes_run(tmp_path):
    epochs = []

    def stop_after_second_epoch(run):
        epochs.append(len(run.history))
        return run.history.epoch.iloc[-1] == 2

    run = fit_mlp(callback=stop_after_second_epoch, out=tmp_path)
    assert (epochs, run.weights_sha256) == ([1, 2], fit_mlp(epochs=2).weights_sha256)
    assert fit_mlp(callback=stop_after_second_epoch, out=tmp_path, resume=True).steps == run.steps


def test_callback_returning_non_boolean_does_not_stop_run():
    assert len(fit_mlp(callback=lambda run: run.history).history) == 4


def test_callback_receives_current_weights_after_best_epoch():
    data, hashes = jd.Dataset(POINTS[:300], QUADRANTS[:300], validation=(POINTS[300:], 3 - QUADRANTS[300:])), []
    run = fit(MLP, data, epochs=3, callback=lambda run: hashes.append(run.weights_sha256))
    assert (run.best_epoch, run.weights_sha256) == (1, hashes[0])
    assert hashes[2] == fit(MLP, data, epochs=3, keep_best=False).weights_sha256 != hashes[0]


def test_fit_calls_every_callback_in_list():
    runs = []
    fit_mlp(callback=[lambda run: len(run.history) == 2, runs.append])
    assert [len(run.history) for run in runs] == [1, 2]


@pytest.mark.parametrize("callback", ["early_stopping", [print, 3], 0])
def test_fit_rejects_non_callable_callback(callback):
    with pytest.raises(jd.UserError, match="callback must be a function"):
        fit_mlp(callback=callback)


def read_records(path):
    """Yield the payload of each TFRecord."""
    data = path.read_bytes()
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        yield data[12 : 12 + length]
        data = data[16 + length :]


def test_tensorboard_logs_complete_history_of_resumed_run(tmp_path):
    event_class = pytest.importorskip("tensorboardX.proto.event_pb2").Event
    fit_mlp(epochs=2, out=tmp_path / "run")
    run = fit_mlp(out=tmp_path / "run", resume=True, tensorboard=tmp_path / "logs")
    (path,) = (tmp_path / "logs").iterdir()
    events = map(event_class.FromString, read_records(path))
    actual = {(event.step, value.tag): value.simple_value for event in events for value in event.summary.value}
    assert actual == pytest.approx(run.history.set_index("step").stack().to_dict())


@pytest.mark.parametrize("free_bytes", [0, 600])
def test_fit_finishes_when_tensorboard_disk_is_full(tmp_path, monkeypatch, caplog, free_bytes):
    class FullDisk(io.RawIOBase):
        size = 0

        def writable(self):
            return True

        def fileno(self):
            return -1

        def write(self, data):
            self.size += len(data)
            if self.size > free_bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return len(data)

    pytest.importorskip("tensorboardX")
    monkeypatch.setattr("tensorboardX.record_writer.open_file", lambda path: io.BufferedWriter(FullDisk()))
    monkeypatch.setattr("tensorboardX.record_writer.os", Mock())
    assert len(fit_mlp(epochs=8, tensorboard=tmp_path).history) == 8
    (warning,) = (message for message in caplog.messages if "TensorBoard" in message)
    assert os.strerror(errno.ENOSPC) in warning


@pytest.mark.parametrize("url", ["gs://bucket/name", Path("gs://bucket/name"), "s3://bucket/name"])
def test_open_tensorboard_rejects_url(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jd.UserError, match="must be a local directory"), open_tensorboard(url):
        pass
    assert not list(tmp_path.iterdir())
