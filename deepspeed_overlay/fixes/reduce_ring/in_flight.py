# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Bounds the bytes of the ZeRO-1/2 buckets that are being reduced.

Note [Loans]
    No bucket is filled twice, so backward can't overwrite one that is still being reduced (#5606). Once launched, it
    goes back to the allocator, tagged with the reduction stream. The allocator reuses such a loan after exactly that
    reduction, and waits for the reduction itself when it runs out. So a loan is never why an allocation elsewhere in
    backward fails, which we could not catch. We keep its event, to count the bytes.

    Timing decides only when the host waits, never what is sent, so the ranks can't diverge.

Note [Backing off]
    The allocator takes loans back by flushing its cache, which costs more than the overlap gains. So a step with a
    flush halves an automatic budget, though never below what stock's buckets hold. Steps without one restore it.
"""

from collections import deque
from typing import NamedTuple

from deepspeed.accelerator import get_accelerator

from ..common.engine_log import announce
from ..common.streams import Event, labelled
from ..common.wait_clock import Cause, waits_for
from .headroom import Headroom

_STEPS_TO_RECOVER = 8  # without a flush, for each doubling of the budget


class _Loan(NamedTuple):
    """A bucket that is being reduced, and the event at which that ends."""

    nbytes: int
    done: Event


class InFlight:
    """The buckets that are being reduced, oldest first."""

    def __init__(self, budget: int, headroom: Headroom | None = None) -> None:
        """With no ``headroom`` the budget is the user's, and stands."""
        self.budget = self._full_budget = budget
        self._calm_steps = 0
        self.held_bytes = 0
        self._headroom = headroom
        self._loans: deque[_Loan] = deque()
        self._retries_before_loans: int | None = None

    def add(self, nbytes: int, done: Event) -> None:
        """Waits for the oldest reductions until this one fits, or is the only one."""
        if self._retries_before_loans is None:
            self._retries_before_loans = _allocator_retries()
        limit = self.budget if self._headroom is None else min(self.budget, self._headroom.bytes_free(nbytes))
        self.limit(limit - nbytes)
        self._loans.append(_Loan(nbytes, done))
        self.held_bytes += nbytes

    def limit(self, nbytes: int) -> None:
        """Waits for the oldest reductions, until at most ``nbytes`` are in flight."""
        while self._loans and (self.held_bytes > nbytes or self._loans[0].done.query()):
            self._retire_oldest()

    def carry_over(self, nbytes: int) -> None:
        """Ends a backward with at most ``nbytes`` in flight."""
        self.limit(nbytes)
        if self._headroom is not None:
            self._headroom.end_backward()

    def end_step(self) -> None:
        self.carry_over(-1)  # also those that count for nothing
        before, self._retries_before_loans = self._retries_before_loans, None
        if before is None or self._headroom is None:
            return
        self._calm_steps = 0 if _allocator_retries() > before else self._calm_steps + 1
        if not self._calm_steps:  # Note [Backing off]
            halved = min(self.budget, max(self.budget // 2, self._headroom.stock_bytes))
            if halved < self.budget == self._full_budget:
                announce(
                    "keeps fewer gradients in flight for some steps, because the allocator had to flush its cache"
                )
            self.budget = halved
        elif self._calm_steps % _STEPS_TO_RECOVER == 0:
            self.budget = min(2 * self.budget, self._full_budget)

    @labelled("wait_for_budget")
    @waits_for(Cause.GRADIENTS)
    def _retire_oldest(self) -> None:
        # The host waits, not a stream: the allocator frees a loan only when it sees that the event has passed.
        loan = self._loans.popleft()
        self.held_bytes -= loan.nbytes
        loan.done.synchronize()


def _allocator_retries() -> int:
    return int(get_accelerator().memory_stats().get("num_alloc_retries", 0))
