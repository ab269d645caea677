"""SIGINT and SIGTERM: deferring them until a checkpoint is saved, and exiting a command promptly."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

_CLEANUP_TIMEOUT_SECONDS = 1.0


@dataclass
class Interrupt:
    signal: int = 0  # the pending signal's number, or 0
    previous_handlers: dict[int, Any] = field(default_factory=dict)

    def deliver(self) -> NoReturn:
        """Call the previous handler of the pending signal, then raise `KeyboardInterrupt` or `SystemExit`."""
        if callable(handler := self.previous_handlers.get(self.signal)):
            handler(self.signal, None)
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)


@contextmanager
def defer_interrupts() -> Iterator[Interrupt]:
    """Record the first signal for the caller to poll, and deliver it on exit, or as soon as a second arrives."""
    interrupt = Interrupt()

    def record_signal(number: int, frame: Any) -> None:
        if interrupt.signal:
            interrupt.deliver()
        interrupt.signal = number

    with ExitStack() as stack:
        interrupt.previous_handlers = _install_handler(record_signal, stack)
        yield interrupt
    if interrupt.signal:
        interrupt.deliver()


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """On a signal, unwind the block, then end the process with status 130 or 143 and no traceback.

    It uses `os._exit`, because the interpreter's shutdown would wait for XLA to finish compiling.
    """

    def start_exit(number: int, frame: Any) -> NoReturn:
        status = 128 + number
        stack.callback(os._exit, status)
        # A finalizer or an import may suppress the exception.
        sys.unraisablehook = lambda _: None
        threading.Timer(_CLEANUP_TIMEOUT_SECONDS, os._exit, [status]).start()
        raise SystemExit(status)

    with ExitStack() as stack:
        _install_handler(start_exit, stack)
        yield


def _install_handler(handler: Callable[[int, Any], None], stack: ExitStack) -> dict[int, Any]:
    """Install `handler` until `stack` exits, and return the previous ones. Only the main thread receives signals."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers: dict[int, Any] = {number: signal.signal(number, handler) for number in numbers}
    for number, previous in previous_handlers.items():
        stack.callback(signal.signal, number, previous or signal.SIG_DFL)
    return previous_handlers
