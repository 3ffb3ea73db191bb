# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gradient buffers for reductions in flight, bounded in bytes.

Note [Slot fence]
    A slot travels with the event that any stream must pass before it writes there. For a reused buffer that is the
    end of its last reduction (#5606). For a new one it is the allocation, because the allocator hands out memory on
    which the allocating stream may still have work queued.

Note [Loans]
    The ring never holds more buffers than double buffering would. To go on past late reductions it hands the newest
    buffer back to the allocator, tagged with the reduction stream, and allocates another. The allocator reuses such
    a loan after exactly that reduction, and waits for the reduction itself when it runs out. So the ring is never why
    an allocation elsewhere in backward fails, which it could not catch. It keeps the event, to count the bytes.
"""

from collections import deque
from dataclasses import dataclass

import torch
from deepspeed.accelerator import get_accelerator

from ..common import torch_private
from ..common.streams import Event, Stream, labelled, record_event
from .headroom import Headroom


@dataclass
class Slot:
    buffer: torch.Tensor
    fence: Event
    launch_number: int = 0

    @labelled("wait_for_buffer")
    def wait_until_writable(self) -> None:
        """Call on each stream that writes to the buffer, before it does. See Note [Slot fence]."""
        get_accelerator().current_stream().wait_event(self.fence)


@dataclass
class _Loan:
    nbytes: int
    done: Event
    launch_number: int


class BufferRing:
    def __init__(
        self,
        stream: Stream,
        numel: int,
        dtype: torch.dtype,
        max_owned: int,
        budget: int,
        headroom: Headroom | None = None,
    ) -> None:
        """``stream`` runs the reductions. ``max_owned`` buffers are allowed whatever the ``budget`` in bytes."""
        self._stream = stream
        self._numel = numel
        self._dtype = dtype
        self._slot_bytes = numel * dtype.itemsize
        self._max_owned = max_owned
        self._launches = 0
        self._owned = 0
        self._launched: deque[Slot] = deque()
        self._loans: deque[_Loan] = deque()
        self._retries_before_loans: int | None = None
        self._lends = True
        self._headroom = headroom
        self.budget = budget
        self.held_bytes = 0

    def resize(self, numel: int, lends: bool) -> None:
        """Call on a drained ring. Unless it ``lends``, it is plain double buffering."""
        self._numel, self._slot_bytes, self._lends = numel, numel * self._dtype.itemsize, lends

    def take(self) -> Slot:
        """A slot to fill: an idle one, else a new one within the budget, else whichever comes free first."""
        self._forget_finished_loans()
        if self._launched and self._launched[0].fence.query():
            return self._launched.popleft()
        if self._launched and self._owned >= self._max_owned:
            limit = self._limit() if self._lends else 0
            while self.held_bytes + self._slot_bytes > limit:
                if not self._loans or self._launched[0].launch_number < self._loans[0].launch_number:
                    return self._launched.popleft()
                self._retire_oldest_loan()
            self._hand_back(self._launched.pop())
        try:
            return self._allocate()
        except torch_private.OutOfMemoryError:
            if not self._launched:
                raise
            # A failed allocation flushes the allocator's cache, which is too slow to repeat in every backward.
            self.budget, self._max_owned = 0, self._owned
            return self._launched.popleft()

    def launched(self, slot: Slot) -> None:
        """Give a slot back, once every reader of it is queued on the reduction stream."""
        self._launches += 1
        self._launched.append(Slot(slot.buffer, record_event(self._stream), self._launches))

    def launched_in_place(self, nbytes: int) -> None:
        """Count as a loan the gradients that are being reduced where they lie, outside any slot."""
        self._forget_finished_loans()
        limit = self._limit(nbytes)  # the rise that the headroom allows for includes this gradient
        while self._loans and self.held_bytes + nbytes > limit:
            self._retire_oldest_loan()
        self._launches += 1
        self.held_bytes += nbytes
        self._add_loan(_Loan(nbytes, record_event(self._stream), self._launches))

    def carry_over(self, nbytes: int) -> None:
        """Let go of every buffer, leaving at most ``nbytes`` in flight. Every slot must have been launched."""
        while self._launched:
            self._hand_back(self._launched.popleft())
        self.limit_loans(nbytes)
        self._end_backward()

    def limit_loans(self, nbytes: int) -> None:
        """Wait for the oldest reductions, until at most ``nbytes`` are in flight."""
        self._forget_finished_loans()
        while self._loans and self.held_bytes > nbytes:
            self._retire_oldest_loan()

    @labelled("wait_for_reductions")
    def drain(self) -> None:
        """Wait for the reduction stream, and for no other. Then drop every buffer."""
        self._stream.synchronize()
        self._launched.clear()
        self._loans.clear()
        self._owned = self.held_bytes = 0
        self._end_backward()
        # The allocator takes loans back by flushing its cache, which costs more than the overlap gains.
        if self._retries_before_loans is not None and _allocator_retries() > self._retries_before_loans:
            self.budget //= 2
        self._retries_before_loans = None

    def _limit(self, in_place_bytes: int = 0) -> int:
        if self._headroom is None:
            return self.budget
        return min(self.budget, self._headroom.bytes_free(self._owned * self._slot_bytes + in_place_bytes))

    def _end_backward(self) -> None:
        if self._headroom is not None:
            self._headroom.end_backward()

    def _allocate(self) -> Slot:
        accelerator = get_accelerator()
        buffer = torch.empty(self._numel, dtype=self._dtype, device=accelerator.current_device_name())
        self._owned += 1
        self.held_bytes += self._slot_bytes
        return Slot(buffer, record_event(accelerator.current_stream()))

    @labelled("release_buffer")
    def _hand_back(self, slot: Slot) -> None:
        """See Note [Loans]."""
        slot.buffer.record_stream(self._stream)
        self._owned -= 1
        self._add_loan(_Loan(self._slot_bytes, record_event(self._stream), self._launches))

    def _add_loan(self, loan: _Loan) -> None:
        if self._retries_before_loans is None:
            self._retries_before_loans = _allocator_retries()
        self._loans.append(loan)

    def _forget_finished_loans(self) -> None:
        while self._loans and self._loans[0].done.query():
            self.held_bytes -= self._loans.popleft().nbytes

    @labelled("wait_for_budget")
    def _retire_oldest_loan(self) -> None:
        # The host waits, not a stream: the allocator frees a loan only when it sees that the event has passed.
        loan = self._loans.popleft()
        loan.done.synchronize()
        self.held_bytes -= loan.nbytes


def _allocator_retries() -> int:
    return int(get_accelerator().memory_stats().get("num_alloc_retries", 0))
