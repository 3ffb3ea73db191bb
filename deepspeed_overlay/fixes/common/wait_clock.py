# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Times how long compute waits for communication, and makes the host wait for nothing.

Both ends of a wait are marked on the stream that computes. So a wait of the host counts for as long as it leaves that
stream idle, and work that runs beside it doesn't count. A CPU has no streams, and goes by the host's clock.
"""

import enum
import functools
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from deepspeed.accelerator import get_accelerator
from torch.compiler import is_dynamo_compiling

from .streams import current_stream, is_capturing

_MOST_WAITS = 100_000  # in case the step never ends

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Cause(enum.Enum):
    """What compute was waiting for."""

    WEIGHTS = enum.auto()
    GRADIENTS = enum.auto()
    RANKS = enum.auto()


class WaitClock:
    """Runs from its creation, on the current stream. Only the newest one counts waits."""

    def __init__(self) -> None:
        self._stream = None if get_accelerator().is_synchronized_device() else current_stream()
        self._waits: list[tuple[Cause, Any, Any]] = []
        self._is_waiting = False
        self._start = self._end = self._mark()
        _running[:] = [weakref.ref(self)]

    def stop(self) -> None:
        _running.clear()
        self._end = self._mark()

    def shares(self) -> dict[Cause, float] | None:
        """Of the time until ``stop``. None while the device has yet to get there."""
        if self._stream is not None and not self._end.query():
            return None
        waited: Counter[Cause] = Counter()
        for cause, start, end in self._waits:
            waited[cause] += self._between(start, end)
        whole = self._between(self._start, self._end) or 1
        return {cause: waited[cause] / whole for cause in Cause}

    def run(self, cause: Cause, function: Callable[[], _Result]) -> _Result:
        is_elsewhere = self._stream is not None and current_stream() != self._stream
        if is_elsewhere or self._is_waiting or len(self._waits) > _MOST_WAITS or is_capturing():
            return function()
        start, self._is_waiting = self._mark(), True
        try:
            return function()
        finally:
            self._is_waiting = False
            self._waits.append((cause, start, self._mark()))

    def _mark(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        event = get_accelerator().Event(enable_timing=True)
        event.record(self._stream)
        return event

    def _between(self, start: Any, end: Any) -> Any:
        return end - start if self._stream is None else start.elapsed_time(end)


_running: list[weakref.ref[WaitClock]] = []


def a_clock_is_running() -> bool:
    return any(clock() for clock in _running)


def waits_for(cause: Cause) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """For a function that waits for a collective, or makes a blocking one, and computes little."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            if is_dynamo_compiling() or not _running or (clock := _running[0]()) is None:
                return function(*args, **kwargs)
            return clock.run(cause, lambda: function(*args, **kwargs))

        return call

    return decorate
