# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides which ZeRO-1/2 gradients are reduced when, so that the ranks make the same calls whatever each has produced.

Note [Planned buckets]
    As in DDP, a backward reduces the planned buckets, all of them and in order, and then all-reduces a map of the used
    parameters. A bucket leaves when it is complete, or when too much waits behind it, and a rank sends zeros for the
    gradients that it lacks. A gradient that comes too late for its bucket, or has no bucket, is unplanned. The map
    lists every rank's unplanned gradients, and they are reduced next, before anything of another backward.

Note [Reducing on demand]
    With no plan yet, a rank all-reduces the map whenever it holds a bucket's worth of gradients, and all ranks reduce
    what any of them holds. Ranks that have finished keep joining until all have. That is slow, since the host waits
    for each map, but it needs no foresight. A rank can't ask for this in the middle of a backward, since the others
    may be waiting for it in a collective of the script's. So unplanned gradients that outgrow stock's bucket wait on
    the host.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..common.rank_sync import PendingMax
from ..common.streams import labelled
from ..common.wait_clock import Cause, waits_for
from .bucket_sender import BucketSender, LocalGradient
from .buckets import Bucket, Weight, cut_into_buckets, kind_of
from .order import GradientOrder

_UNPLANNED_BYTES = 128 * 2**20  # that may always stay on the device


class _UsedParameterMap(NamedTuple):
    """The result of the metadata all-reduce that says which gradients any rank has produced, or still holds."""

    any_is_in_backward: bool
    any_speculation_failed: bool
    any_backward_communicates: bool
    arrivals: list[int]  # for each weight, as in GradientOrder
    held: list[int]


class BucketScheduler:
    """The gradients that wait on this rank for their bucket, and this rank's position among the planned buckets."""

    def __init__(self, weights: Sequence[Weight], sender: BucketSender, bucket_bytes: int, stock_bytes: int) -> None:
        """``stock_bytes`` is the size of stock's bucket."""
        self.is_on_demand = True  # Note [Reducing on demand]
        self.backward_communicates = True  # whether it may have collectives of its own, on any rank
        self._weights = weights
        self._sender = sender
        self._bucket_bytes = bucket_bytes
        self._order = GradientOrder(weights, bucket_bytes)
        self._most_unplanned_bytes = max(stock_bytes, _UNPLANNED_BYTES)
        self._most_waiting_bytes = bucket_bytes * len(set(map(kind_of, weights)))  # a bucket of each kind is filling
        self._held: dict[int, LocalGradient] = {}  # by the weight's number
        self._held_bytes = self._unplanned_bytes = 0
        self._filled_bytes: list[int] = []  # of each planned bucket
        self._next_bucket = 0
        self._speculation_failed = self._lost_a_bucket = False
        self._last_map: PendingMax | None = None  # of a backward that has ended, until ``finish_backward``

    def put(self, weight: Weight, gradient: LocalGradient) -> None:
        """Follow it with ``send_due`` or ``flush``. Each reentrant checkpoint that uses a weight gives a gradient."""
        if (earlier := self._held.get(weight.number)) is not None:
            self._held[weight.number] = self._sender.sum_of(earlier, gradient)
            return
        self._order.note_arrival(weight.number)
        self._held[weight.number] = gradient
        self._held_bytes += weight.nbytes
        if (index := self._order.bucket_of.get(weight.number, -1)) >= self._next_bucket:
            self._filled_bytes[index] += weight.nbytes
        else:
            self._unplanned_bytes += weight.nbytes
            if not self.is_on_demand and self._unplanned_bytes > self._most_unplanned_bytes:
                self._held[weight.number] = gradient._replace(tensor=gradient.tensor.cpu())

    def send_due(self) -> None:
        if self.is_on_demand:
            if self._held_bytes >= self._bucket_bytes:
                self.flush()
            return
        while self._next_bucket < len(self._filled_bytes):
            filled = self._filled_bytes[self._next_bucket]
            waiting_behind = self._held_bytes - self._unplanned_bytes - filled
            if filled < self._order.buckets[self._next_bucket].nbytes and waiting_behind <= self._most_waiting_bytes:
                break
            self._send_next_bucket()

    def flush(self) -> None:
        """Sends all that may leave now: every gradient if they go on demand, and otherwise the complete buckets."""
        if self.is_on_demand:
            self._send_held(self._read_map(self._start_map(is_in_backward=True)))
        else:
            self.send_due()

    def end_backward(self, speculation_failed: bool = False) -> None:
        """Sends the remaining buckets, and starts the map. On demand, ``finish_backward`` must follow at once."""
        while not self.is_on_demand and self._next_bucket < len(self._filled_bytes):
            self._send_next_bucket()
        self._send_the_rest()
        self._speculation_failed = speculation_failed
        self._last_map = self._start_map(is_in_backward=False)
        self._sender.stop_counting()

    def finish_backward(self) -> bool:
        """Reduces the unplanned gradients of a backward that has ended. Returns whether any speculation failed."""
        if self._lost_a_bucket:
            raise RuntimeError("ZeRO-1/2 lost gradients when an earlier reduction raised. Resume from a checkpoint.")
        if self._last_map is None:
            return False
        used, self._last_map = self._read_map(self._last_map), None
        self._send_held(used)
        while used.any_is_in_backward:
            used = self._read_map(self._start_map(is_in_backward=False))
            self._send_held(used)
        self._order.end_backward(used.arrivals, missed=self.is_on_demand or any(used.held))
        self._filled_bytes = [0] * len(self._order.buckets)
        self.backward_communicates = used.any_backward_communicates
        self._next_bucket = self._unplanned_bytes = 0
        self.is_on_demand, self._speculation_failed = not self._filled_bytes, False
        self._sender.stop_counting()
        return used.any_speculation_failed

    def _start_map(self, is_in_backward: bool) -> PendingMax:
        flags = is_in_backward, self._speculation_failed, self._sender.has_seen_other_collectives()
        held = [weight.number in self._held for weight in self._weights]
        return self._sender.start_max([*flags, *self._order.arrivals, *held])

    @labelled("wait_for_used_parameters")
    @waits_for(Cause.GRADIENTS)
    def _read_map(self, pending: PendingMax) -> _UsedParameterMap:
        is_in_backward, failed, communicates, *by_weight = pending.result()
        arrivals, held = by_weight[: len(self._weights)], by_weight[len(self._weights) :]
        return _UsedParameterMap(bool(is_in_backward), bool(failed), bool(communicates), arrivals, held)

    def _send_held(self, used: _UsedParameterMap) -> None:
        weights = [weight for weight in self._weights if used.held[weight.number]]
        weights.sort(key=lambda weight: used.arrivals[weight.number])
        for bucket in cut_into_buckets(weights, self._bucket_bytes):
            self._send(bucket)
        self._send_the_rest()

    def _send_next_bucket(self) -> None:
        self._next_bucket += 1
        self._send(self._order.buckets[self._next_bucket - 1])

    def _send(self, bucket: Bucket) -> None:
        self._held_bytes -= sum(weight.nbytes for weight in bucket.weights if weight.number in self._held)
        self._lost_a_bucket = True  # if what follows raises
        gradients = [self._held.pop(weight.number, None) for weight in bucket.weights]
        self._sender.reduce(bucket, gradients, self.backward_communicates)
        self._lost_a_bucket = False

    def _send_the_rest(self) -> None:
        had_lost, self._lost_a_bucket = self._lost_a_bucket, True
        self._sender.send_the_rest(self.backward_communicates)
        self._lost_a_bucket = had_lost
