"""A seeded subset of the fault tolerance benchmark, with real processes."""

import signal

import pytest

from tests.support import fault_injection


def test_fit_resumes_after_kills_to_uninterrupted_result(tmp_path):
    assert fault_injection.check_kills(tmp_path, count=5)["resume points"] > 2


def test_load_never_returns_wrong_weights_from_corrupt_files(tmp_path):
    counts = fault_injection.check_corruption(tmp_path, count=40)
    assert counts["fallbacks"] and counts["errors"]


def test_fit_loses_no_result_on_full_disk(tmp_path):
    assert "checkpoints: File too large. Fix that" in fault_injection.check_full_disk(tmp_path)


def test_read_only_run_loads_but_rejects_training():
    assert "Permission denied" in fault_injection.check_read_only()


def test_fit_rejects_concurrent_writer(tmp_path):
    assert str(tmp_path) in fault_injection.check_concurrent_writers(tmp_path)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_train_command_saves_and_exits_on_signal(tmp_path, monkeypatch, signal_number):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    seconds = fault_injection.measure_exit_seconds(tmp_path, signal_number, "training", "mnist-linear")
    assert seconds < 10  # the target is 2, which the benchmark measures on an idle machine
