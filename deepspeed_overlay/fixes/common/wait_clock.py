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
    """Runs from its creation, on the current stream. Its time can be cut into laps, such as micro-batches."""

    def __init__(self) -> None:
        self._stream = None if get_accelerator().is_synchronized_device() else current_stream()
        self._waits: list[tuple[Cause, int, Any, Any]] = []  # with the lap, and the marks at both ends
        self._lap = 0
        self._is_waiting = False
        self._start = self._end = self._mark()
        _running.append(weakref.ref(self, _running.remove))

    def next_lap(self) -> None:
        self._lap += 1

    def stop(self) -> None:
        _running[:] = [clock for clock in _running if clock() is not self]
        self._end = self._mark()

    def shares(self) -> dict[Cause, float] | None:
        """Of the time until ``stop``. None while the device has yet to get there."""
        if (by_lap := self.shares_by_lap()) is None:
            return None
        return {cause: sum(lap[cause] for lap in by_lap) for cause in Cause}

    def shares_by_lap(self) -> list[dict[Cause, float]] | None:
        """As ``shares``, which is their sum."""
        if self._stream is not None and not self._end.query():
            return None
        whole = self._between(self._start, self._end) or 1
        by_lap = [dict.fromkeys(Cause, 0.0) for _ in range(self._lap + 1)]
        for cause, lap, start, end in self._waits:
            by_lap[lap][cause] += self._between(start, end) / whole
        return by_lap

    def run(self, cause: Cause, function: Callable[[], _Result]) -> _Result:
        is_elsewhere = self._stream is not None and current_stream() != self._stream
        if is_elsewhere or self._is_waiting or len(self._waits) > _MOST_WAITS or is_capturing():
            return function()
        start, self._is_waiting = self._mark(), True
        try:
            return function()
        finally:
            self._is_waiting = False
            self._waits.append((cause, self._lap, start, self._mark()))

    def _mark(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        event = get_accelerator().Event(enable_timing=True)
        event.record(self._stream)
        return event

    def _between(self, start: Any, end: Any) -> Any:
        return end - start if self._stream is None else start.elapsed_time(end)


_running: list[weakref.ref[WaitClock]] = []


def waits_for(cause: Cause) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """For a function that waits for a collective, or makes a blocking one, and computes little."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            if is_dynamo_compiling() or not _running:
                return function(*args, **kwargs)
            timed = functools.partial(function, *args, **kwargs)
            for clock in filter(None, [reference() for reference in _running]):
                timed = functools.partial(clock.run, cause, timed)
            return timed()

        return call

    return decorate
