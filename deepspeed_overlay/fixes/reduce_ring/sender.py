# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides which ZeRO-1/2 gradients are sent when, so that the ranks make the same calls whatever each has produced.

Note [Plan and rounds]
    A backward sends the buckets of the plan, all of them and in order, and then takes a census. A bucket leaves when
    it is complete, or when too much waits behind it. A rank gives zeros for what it lacks. A gradient that comes too
    late for its bucket, or has none, is a stray. The census lists every rank's strays, and they are sent next, before
    anything of another backward.

    With no plan, backward goes in rounds: a rank takes a census whenever it has a bucket's worth, and all ranks send
    what any of them holds. Those that have finished keep coming until all have. That is slow, since the host waits
    for each census, but it needs no foresight. A rank can't call for rounds in mid-backward, since the others may
    wait for it in a collective of the script's. So if its strays outgrow stock's bucket, it keeps them on the host.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .buckets import Bucket, Weight, cut_into_buckets, kind_of
from .order import SendOrder
from .wire import Piece, Poll, Wire

_STRAY_BYTES = 128 * 2**20  # that may always stay on the device


class _Census(NamedTuple):
    """The result of the metadata all-reduce that says which gradients any rank has produced, or still holds."""

    anyone_goes_on: bool
    anyone_objects: bool
    anyone_communicates: bool
    arrivals: list[int]
    held: list[int]


class Sender:
    """The gradients that wait on this rank for their bucket, and its position in the agreed order."""

    def __init__(self, weights: Sequence[Weight], wire: Wire, bucket_bytes: int, stray_bytes: int) -> None:
        self.bucket_bytes = bucket_bytes
        self.in_rounds = True
        self.backward_communicates = True  # whether it may have collectives of its own, on any rank
        self._weights = weights
        self._wire = wire
        self._ballot = wire.new_ballot(3 + 2 * len(weights))
        self._order = SendOrder(weights, bucket_bytes)
        self._most_stray_bytes = max(stray_bytes, _STRAY_BYTES)
        self._most_waiting_bytes = bucket_bytes * len(set(map(kind_of, weights)))  # a bucket of each kind is filling
        self._held: dict[int, Piece] = {}
        self._held_bytes = self._stray_bytes = 0
        self._filled: list[int] = []  # bytes, by bucket
        self._next = 0
        self._objects = self._lost_a_bucket = False
        self._closing: Poll | None = None

    def put(self, weight: Weight, piece: Piece) -> None:
        """Follow it with ``send_due`` or ``flush``. Each reentrant checkpoint that uses a weight gives it a piece."""
        if (earlier := self._held.get(weight.number)) is not None:
            self._held[weight.number] = self._wire.added(earlier, piece)
            return
        self._order.note_arrival(weight.number)
        self._held[weight.number] = piece
        self._held_bytes += weight.nbytes
        if (index := self._order.bucket_of.get(weight.number, -1)) >= self._next:
            self._filled[index] += weight.nbytes
        else:
            self._stray_bytes += weight.nbytes
            if not self.in_rounds and self._stray_bytes > self._most_stray_bytes:
                self._held[weight.number] = piece._replace(tensor=piece.tensor.cpu())

    def send_due(self) -> None:
        if self.in_rounds:
            if self._held_bytes >= self.bucket_bytes:
                self.flush()
            return
        while self._next < len(self._filled):
            filled = self._filled[self._next]
            waiting = self._held_bytes - self._stray_bytes - filled
            if filled < self._order.buckets[self._next].nbytes and waiting <= self._most_waiting_bytes:
                break
            self._send_next()

    def flush(self) -> None:
        """Sends all that may leave now: in a round everything, and else the plan's complete buckets."""
        if self.in_rounds:
            self._send_held(self._read(self._take_census(goes_on=True)))
        else:
            self.send_due()

    def close(self, objects: bool = False) -> None:
        """Ends this rank's backward. In rounds the others may be waiting for it, so ``settle`` must follow at once."""
        while not self.in_rounds and self._next < len(self._filled):
            self._send_next()
        self._objects = objects
        self._closing = self._take_census(goes_on=False)
        self._wire.stop_counting()

    def settle(self) -> bool:
        """Sends what is left of a closed backward, and begins the next. Returns whether any rank objected to it."""
        if self._lost_a_bucket:
            raise RuntimeError("ZeRO-1/2 lost gradients when an earlier reduction raised. Resume from a checkpoint.")
        if self._closing is None:
            return False
        census, self._closing = self._read(self._closing), None
        self._send_held(census)
        while census.anyone_goes_on:
            census = self._read(self._take_census(goes_on=False))
            self._send_held(census)
        self._order.end_backward(census.arrivals, missed=self.in_rounds or any(census.held))
        self._filled = [0] * len(self._order.buckets)
        self.backward_communicates = census.anyone_communicates
        self._next = self._stray_bytes = 0
        self.in_rounds, self._objects = not self._filled, False
        self._wire.stop_counting()
        return census.anyone_objects

    def _take_census(self, goes_on: bool) -> Poll:
        held = [weight.number in self._held for weight in self._weights]
        return self._wire.poll(
            self._ballot,
            [goes_on, self._objects, self._wire.has_seen_other_collectives(), *self._order.arrivals, *held],
        )

    def _read(self, poll: Poll) -> _Census:
        goes_on, objects, communicates, *rest = poll.result()
        arrivals, held = rest[: len(self._weights)], rest[len(self._weights) :]
        return _Census(bool(goes_on), bool(objects), bool(communicates), arrivals, held)

    def _send_held(self, census: _Census) -> None:
        weights = [weight for weight in self._weights if census.held[weight.number]]
        weights.sort(key=lambda weight: census.arrivals[weight.number])
        for bucket in cut_into_buckets(weights, self.bucket_bytes):
            self._send(bucket)

    def _send_next(self) -> None:
        self._next += 1
        self._send(self._order.buckets[self._next - 1])

    def _send(self, bucket: Bucket) -> None:
        self._held_bytes -= sum(weight.nbytes for weight in bucket.weights if weight.number in self._held)
        self._lost_a_bucket = True  # if this raises
        pieces = [self._held.pop(weight.number, None) for weight in bucket.weights]
        self._wire.reduce(bucket, pieces, self.backward_communicates)
        self._lost_a_bucket = False
