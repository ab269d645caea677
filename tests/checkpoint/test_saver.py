"""When checkpoints are saved, and what an overwrite leaves at each point."""

import itertools
import shutil
import signal
from contextlib import ExitStack
from unittest import mock

import pytest

import jaxdigits as jd
from jaxdigits.checkpoint import run_directory, serialization
from jaxdigits.checkpoint.saver import compute_default_interval
from tests.support.fault_injection import get_training_result, make_bar_dataset


def fit(out, **options):
    recipe = jd.Recipe(batch_size=16, epochs=2, validation=0.25)  # 5 steps per epoch
    return jd.fit(recipe, make_bar_dataset(), out=out, devices=1, progress=False, **options)


def interrupt_overwrite(out, **options):
    with pytest.raises(KeyboardInterrupt):
        fit(out, overwrite=True, callback=lambda run: signal.raise_signal(signal.SIGINT), **options)


def count_checkpoints(directory):
    return len(list((directory / "checkpoints").iterdir()))


@pytest.mark.parametrize("checkpoint_bytes", [10**3, 10**6, 10**8, 10**9])
def test_default_interval_deletes_under_half_of_drive_quota_in_12_hours(checkpoint_bytes):
    assert 12 * 3600 / compute_default_interval(checkpoint_bytes) * checkpoint_bytes < 15e9 / 2


def test_default_interval_is_short_for_small_checkpoints():
    assert compute_default_interval(10**6) == 30


@pytest.mark.parametrize(("checkpoint_bytes", "warning_count"), [(10**8, 0), (10**9, 1)])
def test_default_interval_warns_if_longer_than_half_an_hour(checkpoint_bytes, warning_count, caplog):
    compute_default_interval(checkpoint_bytes)
    assert caplog.text.count("checkpoint_interval") == warning_count


@pytest.mark.parametrize(("interval", "expected_steps"), [(0, {5, 10}), (3600, {10})])
def test_checkpoint_interval_controls_saves(tmp_path, interval, expected_steps):
    with mock.patch.object(serialization, "write_checkpoint", wraps=serialization.write_checkpoint) as write:
        fit(tmp_path, checkpoint_interval=interval)
    saved_steps = {call.args[1].metadata["steps"] for call in write.call_args_list}
    assert saved_steps & {5, 10} == expected_steps


def test_interrupted_overwrite_keeps_previous_run_and_resumes(tmp_path, caplog):
    previous = fit(tmp_path)
    interrupt_overwrite(tmp_path, seed=2)
    interrupt_overwrite(tmp_path, seed=1)
    assert count_checkpoints(tmp_path) == 2  # the abandoned replacement's is deleted
    assert get_training_result(jd.load(tmp_path)) == get_training_result(previous) and "An overwrite of" in caplog.text
    assert get_training_result(fit(tmp_path, resume=True)) == get_training_result(previous)
    with pytest.raises(jd.UserError, match="seed was 1, now 3"):
        fit(tmp_path, seed=3, resume=True)

    resumed = fit(tmp_path, seed=1, resume=True)
    assert resumed.resumed_from_step == 5
    expected = get_training_result(fit(None, seed=1))
    assert get_training_result(resumed) == get_training_result(jd.load(tmp_path)) == expected
    assert count_checkpoints(tmp_path) == 2 and not (tmp_path / "replacement.json").exists()


def test_overwrite_loads_and_resumes_after_every_file_operation(tmp_path):
    """A copy of the directory after an operation is what a kill at that point would leave."""
    output_directory, snapshots, counter = tmp_path / "run", [], itertools.count()
    previous = fit(output_directory, epochs=1)

    def add_snapshot(function):
        def call_and_copy(*arguments, **options):
            result = function(*arguments, **options)
            snapshots.append(shutil.copytree(output_directory, tmp_path / str(next(counter))))
            return result

        return call_and_copy

    operations = [
        (serialization, "write_checkpoint"),
        (serialization, "delete_checkpoints"),
        (run_directory, "write_record"),
        (run_directory.RunDirectory, "remove_file"),
    ]
    with ExitStack() as stack:
        for owner, name in operations:
            stack.enter_context(mock.patch.object(owner, name, add_snapshot(getattr(owner, name))))
        interrupt_overwrite(output_directory, seed=1)
        replacement = fit(output_directory, seed=1, resume=True)

    loaded = [jd.load(snapshot).weights_sha256 for snapshot in snapshots]
    assert [key for key, _ in itertools.groupby(loaded)] == [previous.weights_sha256, replacement.weights_sha256]
    for snapshot in snapshots:
        resumed = get_training_result(fit(snapshot, seed=1, resume=True))
        assert resumed == get_training_result(jd.load(snapshot)) == get_training_result(replacement)
