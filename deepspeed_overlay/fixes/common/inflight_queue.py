# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Bounds the bytes of the gradients that a communication stream is still reducing.

The host runs ahead of the device. With ``record_stream`` alone it would therefore allocate gradients without bound,
since the allocator takes a block back only once it sees that the block's reader has finished. Here every bucket
travels with the event at which its reduction ends, and the oldest buckets are waited for when the queue is too full.
"""

from collections import deque
from typing import NamedTuple

import torch

from .streams import Event, Stream, labelled
from .wait_clock import Cause, waits_for


class HeldBucket(NamedTuple):
    """Gradients that the queue keeps alive. Their own streams wait for the reduction, so the host never does.

    The memory comes back at a fixed point in the program, which makes the peak independent of timing.
    """

    nbytes: int
    done: Event
    tensors: list[torch.Tensor]
    producers: frozenset[Stream]

    def has_come_back(self) -> bool:
        return False

    @labelled("release_gradients")
    @waits_for(Cause.GRADIENTS)
    def release(self) -> None:
        for producer in self.producers:
            producer.wait_event(self.done)


class FreedBucket(NamedTuple):
    """A buffer that was freed after ``record_stream``, so that the allocator can take it back when it runs out.

    Such a bucket is never the reason why an allocation fails, and so suits a queue of many gigabytes. The host has to
    wait for it, because the allocator reuses the memory only when it sees that the event has passed.
    """

    nbytes: int
    done: Event

    def has_come_back(self) -> bool:
        return bool(self.done.query())

    @labelled("wait_for_budget")
    @waits_for(Cause.GRADIENTS)
    def release(self) -> None:
        self.done.synchronize()


class InFlightQueue:
    """The buckets that are being reduced, oldest first."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._buckets: deque[HeldBucket | FreedBucket] = deque()

    def push(self, bucket: HeldBucket | FreedBucket, older_bytes: int) -> None:
        """Leaves at most ``older_bytes`` of earlier buckets in flight beside the new one."""
        self.trim(older_bytes)
        self._buckets.append(bucket)
        self.nbytes += bucket.nbytes

    def trim(self, nbytes: int) -> None:
        """Waits for the oldest reductions, until at most ``nbytes`` are in flight."""
        while self._buckets and (self.nbytes > nbytes or self._buckets[0].has_come_back()):
            oldest = self._buckets.popleft()
            self.nbytes -= oldest.nbytes
            oldest.release()

    def drain(self) -> None:
        self.trim(-1)  # a bucket may count as no bytes
