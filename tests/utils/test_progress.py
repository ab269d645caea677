import re
from types import SimpleNamespace

import pytest

from jaxdigits.utils import progress
from jaxdigits.utils.progress import ProgressBar

METRICS = {"loss": 2.3026, "accuracy": 1.0}
ROW = {"epoch": 1000, **METRICS, "validation_loss": 12.5, "validation_accuracy": 1.0}


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    return now


@pytest.fixture(autouse=True)
def unset_terminal_variables(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def test_progress_bar_logs_periodically_without_terminal(capsys, clock):
    with ProgressBar("Training on 1 x cpu", 1000, enabled=True) as progress_bar:
        for step in range(1, 41):
            clock[0] = step
            progress_bar.update(step, METRICS, 1.0, 64)
        for epoch in range(1, 5):
            progress_bar.end_epoch(ROW | {"epoch": epoch}, is_last=epoch == 4)
    out, err = capsys.readouterr()
    epoch = "loss 2.3026  accuracy 100.00%  (validation 12.5000, 100.00%)  64 examples/s  16:00 left"
    assert not out
    assert err.splitlines() == [
        "Training on 1 x cpu",
        "step 31  loss 2.3026  accuracy 100.00%  64 examples/s  16:09 left",
        *(f"epoch {number}  {epoch}" for number in range(1, 5)),
    ]


@pytest.mark.parametrize(
    ("is_terminal", "epoch_count", "epoch_seconds", "expected"),
    [
        (False, 200, 0, range(1, 201)),
        (True, 50, 0, range(1, 51)),
        (True, 1000, 0, [1, *range(20, 1001, 20)]),
        (True, 60, 31, range(1, 61)),
    ],
)
def test_only_terminal_omits_epochs(capsys, monkeypatch, clock, is_terminal, epoch_count, epoch_seconds, expected):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    with ProgressBar("Training", epoch_count, enabled=True, epoch_count=epoch_count) as progress_bar:
        for epoch in range(1, epoch_count + 1):
            clock[0] += epoch_seconds
            progress_bar.end_epoch(ROW | {"epoch": epoch}, is_last=epoch == epoch_count)
    assert [*map(int, re.findall(r"epoch (\d+)", capsys.readouterr().err))] == [*expected]


def test_epoch_line_shows_monitor(capsys):
    with ProgressBar("Training", 1, enabled=True, monitor="macro_f1") as progress_bar:
        progress_bar.end_epoch(ROW | {"validation_macro_f1": 0.25}, is_last=True)
    assert "(validation 12.5000, 100.00%, macro_f1 0.25)" in capsys.readouterr().err


def test_progress_bar_fits_80_columns(capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    with ProgressBar("Training", 10**8, enabled=True) as progress_bar:
        progress_bar.update(10**7, METRICS, 10_000, 128)
        progress_bar.end_epoch(ROW, is_last=True)
    lines = re.split(r"[\r\n]", re.sub(r"\x1b\[[\d;?]*\w", "", capsys.readouterr().err))
    assert max(map(len, lines)) <= 80
    assert any(line.endswith("10% loss 2.3026  accuracy 100.00%  1,280,000 examples/s  150:00 left") for line in lines)
    assert "epoch 1000  loss 2.3026  accuracy 100.00%  (validation 12.5000, 100.00%)" in lines


def test_disabled_progress_bar_prints_nothing(capsys):
    with ProgressBar("Training", 1, enabled=False) as progress_bar:
        progress_bar.update(1, METRICS, 1.0, 1)
        progress_bar.end_epoch(ROW, is_last=True)
    assert capsys.readouterr() == ("", "")
