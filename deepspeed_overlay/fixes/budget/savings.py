# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Times one step, to learn how much of a step each use of spare memory would save."""

import time
from typing import Protocol

from ..common.memory_budget import Spender
from ..common.wait_clock import Cause, WaitClock
from ..diagnostics.first_steps import RECOMPUTED_SHARE
from .policy import SPARED_SHARE_OF_UPDATE


class WeightCache(Protocol):
    """ZeRO-3's gathered weights. With them, ZeRO-3 itself tells the budget when a pass or an update ends."""

    def missing_bytes(self) -> int: ...


class OptimizerState(Spender, Protocol):
    """The part of an offloaded optimizer's state that is on the device."""

    update_seconds: float

    def wanted_bytes(self) -> int: ...
    def could_keep_more(self) -> bool: ...
    def grow(self, nbytes: int) -> None: ...
    def shrink(self, nbytes: int) -> None: ...
    def release(self) -> None: ...


class Savings:
    """The share of a step that each use would save, from one timed step.

    In that step activations come first, so that it shows what gathering the weights and the update cost.
    """

    def __init__(self, cache: WeightCache | None, state: OptimizerState | None) -> None:
        self.activations, self.weights_per_byte, self.optimizer_state = 1.0, 0.0, 0.0
        self._cache, self._state = cache, state
        self._running: WaitClock | None = None
        self._unread: WaitClock | None = None
        self._start = self._update_seconds_before = self._update_share = 0.0
        self._missing_bytes = 0  # of weights

    def start(self) -> None:
        self._running, self._start = WaitClock(), time.perf_counter()
        self._update_seconds_before = self._state.update_seconds if self._state else 0.0

    def stop(self) -> None:
        """An offloaded update makes the host wait for the device, so the host's clock gives its share."""
        if self._running is not None:
            self._running.stop()
            self._running, self._unread = None, self._running
            self._missing_bytes = self._cache.missing_bytes() if self._cache else 0
            seconds = self._state.update_seconds - self._update_seconds_before if self._state else 0.0
            self._update_share = seconds / (time.perf_counter() - self._start)

    def read(self) -> None:
        """Does nothing until the device has finished that step."""
        if self._unread is not None and (waits := self._unread.shares()) is not None:
            self._unread = None
            self.activations = RECOMPUTED_SHARE * max(0.0, 1 - sum(waits.values()) - self._update_share)
            self.weights_per_byte = waits[Cause.WEIGHTS] / max(1, self._missing_bytes)
            self.optimizer_state = SPARED_SHARE_OF_UPDATE * self._update_share
