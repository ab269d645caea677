import signal
import subprocess
import sys

import pytest

from jaxdigits.utils.signals import defer_interrupts

SCRIPT_TEMPLATE = """
import signal, sys, time
from concurrent.futures import ThreadPoolExecutor
from jaxdigits.utils.signals import exit_on_interrupt

class SignalInFinalizer:
    def __del__(self):
        signal.raise_signal(int(sys.argv[1]))

with exit_on_interrupt():
    compilation = ThreadPoolExecutor().submit(time.sleep, 60)
    try:
        {statement}
        compilation.result()
    finally:
        print("cleaned up", flush=True)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_exit_on_interrupt_unwinds_without_waiting_for_threads(signal_number):
    script = SCRIPT_TEMPLATE.format(statement="signal.raise_signal(int(sys.argv[1]))")
    result = subprocess.run(
        [sys.executable, "-c", script, str(signal_number)], capture_output=True, text=True, timeout=20
    )
    assert (result.returncode, result.stdout, result.stderr) == (128 + signal_number, "cleaned up\n", "")


def test_exit_on_interrupt_exits_if_exception_is_suppressed():
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT_TEMPLATE.format(statement="SignalInFinalizer()"), "2"],
        capture_output=True,
        timeout=20,
    )
    assert (result.returncode, result.stderr) == (130, b"")


def test_defer_interrupts_calls_previous_handler_on_exit():
    events = []
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: events.append("handled"))
    try:
        with pytest.raises(SystemExit, match="143"), defer_interrupts():
            signal.raise_signal(signal.SIGTERM)
            events.append("saved")
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert events == ["saved", "handled"]


def test_defer_interrupts_delivers_second_signal_immediately():
    with defer_interrupts() as interrupt:
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        interrupt.signal = 0
