# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps tensors alive for a side stream that reads them, up to a budget in bytes.

``record_stream`` would do the same with no bound: the host runs ahead of the device, and the allocator takes a block
back only when it sees that the reader has finished. Here the streams that produced a tensor wait for the reader's
event, and the tensor is dropped, so that the next allocation can have it.
"""

import weakref
from collections import deque
from typing import NamedTuple

import torch

from ..common.streams import Event, Stream, labelled
from ..common.wait_clock import Cause, waits_for


class _Held(NamedTuple):
    """Tensors that a side stream reads, and the event after which their memory may be reused."""

    tensors: list[torch.Tensor]
    nbytes: int
    producers: frozenset[Stream]
    read: Event


class ReleaseQueue:
    """The tensors that are in flight, oldest first."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._held: deque[_Held] = deque()
        weakref.finalize(self, _release, self._held, 0).atexit = False  # a backward that raised never drains it

    @property
    def held_bytes(self) -> int:
        return sum(held.nbytes for held in self._held)

    def push(self, tensors: list[torch.Tensor], producers: frozenset[Stream], read: Event) -> None:
        """Hold ``tensors`` until ``read``. The newest are held on top of the budget, or nothing would overlap."""
        _release(self._held, self._budget)
        self._held.append(_Held(tensors, sum(tensor.nbytes for tensor in tensors), producers, read))

    def drain(self) -> None:
        _release(self._held, 0)


@labelled("release_gradients")
@waits_for(Cause.GRADIENTS)
def _release(queue: deque[_Held], keep_bytes: int) -> None:
    excess = sum(held.nbytes for held in queue) - keep_bytes
    while excess > 0:
        oldest = queue.popleft()
        for producer in oldest.producers:
            producer.wait_event(oldest.read)
        excess -= oldest.nbytes
