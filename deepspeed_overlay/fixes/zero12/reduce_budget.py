# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides how many bytes of ZeRO-1/2 gradients may be in flight.

Note [No buffer is reused]
    No bucket is filled twice, so backward can't overwrite one that is still being reduced (#5606). A launched bucket
    is freed after ``record_stream``. The allocator reuses its memory after exactly that reduction, and waits for the
    reduction itself when it runs out. So a bucket in flight never makes an allocation elsewhere in backward fail,
    which we could not catch.

    The budget decides only when this rank's host waits. It never changes what is sent.

Note [Backing off]
    An allocator that runs out takes the buckets back by flushing its cache, which costs more than the overlap gains.
    So a step with a flush halves an automatic budget, though never below what stock's buckets hold. Steps without a
    flush restore it.
"""

from deepspeed.accelerator import get_accelerator

from ..common.engine_log import announce
from ..common.inflight_queue import FreedBucket, InFlightQueue
from ..common.memory import Headroom

_STEPS_TO_RECOVER = 8  # without a flush, for each doubling of the budget


class ReduceBudget:
    """The ``reduce_budget`` of one optimizer, and the queue of buckets that it bounds."""

    def __init__(self, nbytes: int, stock_bytes: int | None = None, largest_gradient_bytes: int = 0) -> None:
        """A budget with no ``stock_bytes`` is the user's, and stands.

        An automatic budget must not raise the peak above stock's. Stock holds ``stock_bytes`` of buckets all through
        backward, so that much is always free. Beyond that, buckets may use the headroom under the peak so far.
        """
        self.nbytes = self._full_bytes = nbytes
        self.stock_bytes = stock_bytes
        self.queue = InFlightQueue()
        self._headroom = Headroom(2 * largest_gradient_bytes)  # it is beside its copy between two measurements
        self._calm_steps = 0
        self._flushes_before_step: int | None = None

    def add(self, bucket: FreedBucket) -> None:
        """Waits for the oldest reductions until ``bucket`` fits, or is the only one in flight."""
        if self._flushes_before_step is None:
            self._flushes_before_step = _count_flushes()
        limit = self.nbytes
        if self.stock_bytes is not None:
            limit = min(limit, max(self.stock_bytes, self._headroom.measure(about_to_free=bucket.nbytes)))
        self.queue.push(bucket, older_bytes=limit - bucket.nbytes)

    def end_backward(self, left_in_flight: int) -> None:
        self.queue.trim(left_in_flight)
        self._headroom.pause()

    def end_step(self) -> None:
        """Waits for every reduction. See Note [Backing off]."""
        self.queue.drain()
        self._headroom.pause()
        flushes_before, self._flushes_before_step = self._flushes_before_step, None
        if flushes_before is None or self.stock_bytes is None:
            return
        self._calm_steps = 0 if _count_flushes() > flushes_before else self._calm_steps + 1
        if not self._calm_steps:
            halved = min(self.nbytes, max(self.nbytes // 2, self.stock_bytes))
            if halved < self.nbytes == self._full_bytes:
                announce(
                    "keeps fewer gradients in flight for some steps, because the allocator had to flush its cache"
                )
            self.nbytes = halved
        elif self._calm_steps % _STEPS_TO_RECOVER == 0:
            self.nbytes = min(2 * self.nbytes, self._full_bytes)


def _count_flushes() -> int:
    return int(get_accelerator().memory_stats().get("num_alloc_retries", 0))
