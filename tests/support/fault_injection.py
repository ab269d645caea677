"""Fault injection in real training processes. Each `check_` function asserts the outcome and returns a summary."""

import io
import json
import logging
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, redirect_stderr, suppress
from functools import cache, partial
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxdigits as jd
from jaxdigits.checkpoint import saver
from jaxdigits.training import step_runner
from jaxdigits.training.job import SaveError

RECIPE = jd.Recipe(
    "fault-injection",
    (jd.Conv(4), jd.BatchNorm(), jd.Pool(), jd.Dropout(0.25)),
    augment=jd.Augment(rotation_degrees=10, shift=0.1),
    batch_size=16,
    epochs=60,
    validation=0.25,
    keep_best=False,  # so that the weights depend on every step
)
STEPS_PER_EPOCH = 5
TIMEOUT_SECONDS = 180
UNREACHABLE_EPOCH_COUNT = 10**6
NOBODY_UID = 65534

# Each process is forked from a server that has done the imports, which would otherwise take most of the time.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["jaxdigits.training.api", "orbax.checkpoint"])


def make_bar_dataset(count=96, seed=0):
    """Return noisy 8x8 images, whose class determines the row of a faint horizontal bar."""
    labels = np.arange(count) % 3
    images = np.random.RandomState(seed).randint(0, 200, (count, 8, 8, 1)).astype(np.uint8)
    images[np.arange(count), 2 * labels + 2] += 55
    return jd.Dataset(images, labels)


def get_training_result(run):
    """Return the weights' hash and the history without timings. An interruption must not change either."""
    return run.weights_sha256, [{**row, "seconds": None} for row in run.epoch_log.rows]


def _fit(out, **settings):
    return jd.fit(RECIPE, make_bar_dataset(), out=out, resume=out is not None, devices=1, progress=False, **settings)


class _ChildProcess:
    """Calls `function(send, *arguments)` in a new process. `receive` returns each sent value, then the result."""

    def __init__(self, function, *arguments):
        self._reader, writer = _context.Pipe(duplex=False)
        self._process = _context.Process(target=_run_child, args=(writer, function, arguments), daemon=True)
        self._process.start()
        writer.close()

    def receive(self):
        assert self._reader.poll(TIMEOUT_SECONDS), "the child process timed out"
        return self._reader.recv()

    def kill(self):
        self._process.kill()
        self._process.join()
        assert self._process.exitcode == -signal.SIGKILL


def _run_child(writer, function, arguments):
    jax.config.update("jax_num_cpu_devices", 1)
    with redirect_stderr(io.StringIO()) as stderr:
        result = function(writer.send, *arguments)
    assert not stderr.getvalue(), stderr.getvalue()
    writer.send(result)


@contextmanager
def _capture_warnings():
    handler = BufferingHandler(sys.maxsize)
    with mock.patch.multiple(logging.getLogger("jaxdigits"), handlers=[handler], propagate=False):
        yield handler.buffer


@contextmanager
def _observe_saves(callback):
    """Call `callback` before training and after each save. Calls run few steps, so that saves occur mid-epoch."""
    write = saver.CheckpointSaver._write_or_warn

    def write_and_notify(*arguments):
        write(*arguments)
        callback()

    with (
        mock.patch.object(step_runner, "_CPU_RANGE_SECONDS", 0.0005),
        mock.patch.object(saver, "_import_orbax", callback),
        mock.patch.object(saver.CheckpointSaver, "_write_or_warn", write_and_notify),
    ):
        yield


def _train_to_completion(send, out, epochs):
    return get_training_result(_fit(out, epochs=epochs))


def _train_until_killed(send, out):
    with _capture_warnings() as warnings, _observe_saves(lambda: send(len(warnings))):
        _fit(out, epochs=UNREACHABLE_EPOCH_COUNT, checkpoint_interval=0)


def check_kills(directory, count=50, seed=0):
    """Kill one run `count` times: during startup, or at a random time after 0 to 3 more saves."""
    rng, out, saved_steps, interrupted_save_count = random.Random(seed), directory / "killed", set(), 0
    for index in range(count):
        start_time, child = time.time(), _ChildProcess(_train_until_killed, out)
        for _ in range(index % 5):
            assert not child.receive(), "a kill must never leave a corrupt checkpoint"
        time.sleep(rng.uniform(0, 0.1 if index % 5 else 0.8))
        child.kill()
        interrupted_save_count += any(path.stat().st_mtime > start_time for path in out.glob("checkpoints/*-tmp*"))
        records = [json.loads(path.read_text()) for path in out.glob("checkpoints/*[0-9]/facts/metadata")]
        saved_steps.add(max((record["facts"]["steps"] for record in records), default=0))
    epochs = max(saved_steps) // STEPS_PER_EPOCH + 3
    resumed, uninterrupted = (_ChildProcess(_train_to_completion, path, epochs).receive() for path in (out, None))
    assert resumed == uninterrupted
    return {"kills": count, "mid-save": interrupted_save_count, "resume points": len(saved_steps), "epochs": epochs}


def _load_corrupt_copies(send, directory, count, seed):
    original, copy, rng, counts = directory / "original", directory / "corrupt", random.Random(seed), Counter()
    older, newer = _fit(original, epochs=1), _fit(original, epochs=2)
    first, *_, last = sorted((original / "checkpoints").iterdir())
    files = sorted(path for path in original.rglob("*") if path.is_file() and path.stat().st_size)
    for file in files + rng.choices(files, [path.stat().st_size for path in files], k=count - len(files)):
        expected, fallback = newer, older
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(original, copy)
        if first in file.parents:  # the older checkpoint is read only if there is no newer one
            shutil.rmtree(copy / last.relative_to(original))
            expected, fallback = older, None
        content = bytearray(file.read_bytes())
        offset = rng.randrange(len(content))
        content[offset] ^= 1 << rng.randrange(8)
        (copy / file.relative_to(original)).write_bytes(content if rng.random() < 0.5 else content[:offset])
        try:
            with _capture_warnings() as warnings:
                run = jd.load(copy)
        except jd.UserError as error:
            assert str(copy) in str(error)
            counts["errors"] += 1
            continue
        used_fallback = any("is corrupt" in warning.getMessage() for warning in warnings)
        assert get_training_result(run) == get_training_result(fallback if used_fallback else expected), file
        assert (run.recipe, run.problem) == (newer.recipe, newer.problem), file
        counts["fallbacks" if used_fallback else "unaffected loads"] += 1
    return {"files": len(files), **counts}


def check_corruption(directory, count=50, seed=0):
    """Flip a bit in, or truncate, each stored file once, then files sampled by size, for `count` loads in total."""
    return _ChildProcess(_load_corrupt_copies, directory, count, seed).receive()


def _fill_disk(path):
    with suppress(OSError), path.open("wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass


def _train_on_full_disk(send, out, filler_path):
    previous, limits = _fit(out, epochs=2), resource.getrlimit(resource.RLIMIT_FSIZE)
    set_size_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE)
    exhaust_space = partial(_fill_disk, filler_path) if filler_path else partial(set_size_limit, (500, limits[1]))
    try:
        with _observe_saves(cache(exhaust_space)), _capture_warnings() as warnings:
            _fit(out, checkpoint_interval=0.001)
    except SaveError as error:
        message, in_memory = str(error), error.run
    else:
        raise AssertionError("expected a SaveError")
    assert "Training continues" in warnings[0].getMessage()
    assert get_training_result(jd.load(out)) == get_training_result(previous)
    assert not any(out.glob("checkpoints/*-tmp*"))
    filler_path.unlink() if filler_path else set_size_limit(limits)
    return message, *map(get_training_result, (in_memory, _fit(out), _fit(None)))


def check_full_disk(directory, small_disk=None):
    """Exhaust the disk space as training starts: by filling `small_disk`, or else with a file size limit."""
    child = _ChildProcess(_train_on_full_disk, (small_disk or directory) / "full", small_disk and small_disk / "filler")
    message, in_memory, resumed, uninterrupted = child.receive()
    assert in_memory == resumed == uninterrupted
    return message


def _use_read_only_run(send, out):
    def resume_and_predict():
        result = get_training_result(_fit(out, epochs=2))
        return result, jd.predict(jd.load(out), make_bar_dataset()).probabilities.tolist()

    expected = resume_and_predict()
    for path in [out, *out.rglob("*")]:
        path.chmod(0o555)
    if os.getuid() == 0:  # root ignores permissions
        os.setuid(NOBODY_UID)
    assert resume_and_predict() == expected
    return [_get_training_error(send, directory) for directory in (out, out / "new")]


def _get_training_error(send, out, epochs=RECIPE.epochs):
    try:
        _fit(out, epochs=epochs)
    except jd.UserError as error:
        return str(error)
    raise AssertionError("expected a UserError")


def check_read_only():
    """A finished read-only run loads, predicts and is returned by `resume`. Further training raises an error."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        messages = _ChildProcess(_use_read_only_run, Path(directory, "run")).receive()
    assert all(f"Cannot write to {directory}" in message for message in messages)
    return messages[0]


def check_concurrent_writers(directory):
    """A second process raises an error, and the first keeps training."""
    first = _ChildProcess(_train_until_killed, directory / "shared")
    first.receive()
    message = _ChildProcess(_get_training_error, directory / "shared", UNREACHABLE_EPOCH_COUNT).receive()
    first.kill()
    assert "Another process is training" in message
    return message


def measure_exit_seconds(directory, signal_number, phase, recipe="mnist-cnn"):
    """Return the seconds from a signal to the exit of `jaxdigits train`, in `phase`: loading, compiling or training."""
    directory = Path(tempfile.mkdtemp(dir=directory))
    out, cache_directory = directory / "run", directory / "cache"
    arguments = ["train", recipe, "--data=mnist-sample", "--epochs=1000", f"--out={out}"]
    environment = os.environ | ({} if phase == "training" else {"JAXDIGITS_CACHE": str(cache_directory)})
    command = [sys.executable, "-m", "jaxdigits", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            if phase == "training":
                next(line for line in process.stderr if line.startswith("Training"))
            while phase != "training" and process.poll() is None and not cache_directory.exists():
                time.sleep(0.005)  # the cache directory is created just before the data is read
            time.sleep({"loading": 0, "compiling": 1, "training": 0.5}[phase])
            process.send_signal(signal_number)
            signal_time = time.perf_counter()
            status = process.wait(TIMEOUT_SECONDS)
            seconds = time.perf_counter() - signal_time
        finally:
            process.kill()
        stderr = process.stderr.read()
    assert status == 128 + signal_number, (status, stderr)
    if phase == "training":
        assert "Saved at step" in stderr and "Traceback" not in stderr and "absl" not in stderr, stderr
        assert any(out.glob("checkpoints/*[0-9]"))
    else:
        assert not stderr and not out.exists(), stderr
    return seconds
