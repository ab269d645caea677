"""Training several models in one program, while each keeps its own thread, epoch loop, history and checkpoints."""

import threading
from concurrent.futures import Future
from typing import Any, NamedTuple

from jaxdigits.core.compiled_steps import CompiledSteps, StepInputs
from jaxdigits.core.train_state import Carry, State


class _Request(NamedTuple):
    trip_count: int
    state: State
    inputs: StepInputs
    result: Future[Carry]


class ModelStack:
    """Combines the loop calls of `size` threads into calls of one vectorized executable.

    The threads must train equal programs on the same data and device, and each must call `leave` when it ends.
    """

    def __init__(self, size: int) -> None:
        self.size = self._active_count = size
        self._requests: list[_Request] = []
        self._steps: CompiledSteps | None = None
        self.lock = threading.Lock()
        self.resident_data: dict[str, Any] = {}  # one copy for all models

    def train(self, steps: CompiledSteps, trip_count: int, state: State, inputs: StepInputs) -> Carry:
        """Do `steps.train`, as soon as every active thread has called this."""
        request = _Request(trip_count, state, inputs, Future())
        with self.lock:
            self._steps = self._steps or steps
            self._requests.append(request)
            self._launch_if_ready()
        return request.result.result()

    def leave(self) -> None:
        with self.lock:
            self._active_count -= 1
            self._launch_if_ready()

    def _launch_if_ready(self) -> None:
        if not (self._steps and 0 < len(self._requests) == self._active_count):
            return
        trip_count = min(request.trip_count for request in self._requests)
        selected = [request for request in self._requests if request.trip_count == trip_count]
        self._requests = [request for request in self._requests if request.trip_count != trip_count]
        # A model that has stopped is replaced by a copy of another, so that one executable serves throughout.
        _, states, inputs, _ = zip(*selected, *selected[:1] * (self.size - len(selected)), strict=True)
        try:
            for request, carry in zip(selected, self._steps.train_stacked(trip_count, states, inputs), strict=False):
                request.result.set_result(carry)
        except Exception as error:
            for request in selected:
                request.result.set_exception(error)
