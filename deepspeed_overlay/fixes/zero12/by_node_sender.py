# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Reduces ZeRO-1/2 gradients within each node first, so that a node sends only its sum of what other nodes own.

A bucket has a range for each node that owns some of it, and each range takes three steps. Every node reduce-scatters
it, which leaves each rank a shard of its node's sum. That shard is reduced to the rank's counterpart in the owning
node, so all ranks drive the slow link together. The owning node then all-gathers the shards.

Note [Both directions at once]
    Partitions follow the model's order. On two nodes, the first half of a backward would thus send only to the second
    node, and the second half only to the first. So a shard waits for one that goes the other way, as long as the
    waiting shards take less memory than stock's bucket. Which shards wait follows from the buckets alone, on every
    rank alike.
"""

from typing import Any, NamedTuple

import torch
from deepspeed import comm as dist

from ..common.by_node import ByNode
from ..common.collectives import FLAT
from ..common.packing import padding_to_align
from ..common.streams import Stream, switched_to
from ..common.wait_clock import Cause, waits_for
from .accumulation import AccumulatedGradients
from .bucket_sender import BucketSender
from .buckets import Bucket
from .reduce_budget import ReduceBudget

_LATENCY_BYTES_PER_NODE = 250_000  # what a 100 Gb link carries in a slow hop of 20 us


class _Shard(NamedTuple):
    """This rank's shard of its node's sum, for the range of a bucket that one node owns."""

    bucket: Bucket
    owning_node: int
    start: int  # of that range in the bucket
    tensor: torch.Tensor
    buffer: torch.Tensor | None  # the bucket's, to gather into. A shard that waits lets go of it.


class ByNodeSender(BucketSender):
    """The reduction stream of a ZeRO-1/2 optimizer whose nodes are joined by a slow link."""

    def __init__(
        self,
        optimizer: Any,
        stream: Stream,
        accumulated: AccumulatedGradients,
        budget: ReduceBudget | None,
        by_node: ByNode,
        most_waiting_bytes: int,
    ) -> None:
        super().__init__(optimizer, stream, accumulated, budget)
        self._by_node = by_node
        self._ordered_groups += [by_node.within, by_node.across]
        self._most_waiting_bytes = most_waiting_bytes
        self._waiting: list[_Shard] = []  # all for one node

    def send_the_rest(self, backward_communicates: bool) -> None:
        if self._waiting:
            with self._launching(backward_communicates):
                while self._waiting:
                    self._send_across([self._waiting.pop()])

    def _launch(self, bucket: Bucket, buffer: torch.Tensor) -> None:
        if not (ranges := self._ranges_by_node(bucket)):
            super()._launch(bucket, buffer)
            return
        with switched_to(self._stream):
            shards = self._reduce_within_the_node(bucket, buffer, ranges)
        for shard in shards:  # Note [Both directions at once]
            if self._waiting and self._waiting[-1].owning_node != shard.owning_node:
                self._send_across([*self._take_partner(shard), shard])
            elif sum(each.tensor.nbytes for each in (*self._waiting, shard)) <= self._most_waiting_bytes:
                self._waiting.append(shard._replace(buffer=None))
            else:
                self._send_across([shard])
        self._let_go(buffer, bucket.nbytes)

    def _take_partner(self, shard: _Shard) -> list[_Shard]:
        """The largest waiting shard of at most twice this size, if any. A larger one would idle one direction."""
        sizes = {len(each.tensor): index for index, each in enumerate(self._waiting)}
        fitting = [size for size in sizes if size <= 2 * len(shard.tensor)]
        return [self._waiting.pop(sizes[max(fitting)])] if fitting else []

    def _ranges_by_node(self, bucket: Bucket) -> dict[int, range]:
        """The range of ``bucket`` that covers each node's spans. There are none if it is better sent flat."""
        ranges: dict[int, range] = {}
        for owner, start, end in bucket.spans if self._by_node.serves(bucket.process_group) else ():
            if owner is None:
                return {}
            node = owner // self._by_node.ranks_in_a_node
            ranges[node] = range(ranges[node].start if node in ranges else start, end)
        further_hops = self._by_node.nodes - 2  # of each range's chain, beyond the one that any collective makes
        return ranges if len(ranges) * further_hops * _LATENCY_BYTES_PER_NODE <= bucket.nbytes else {}

    @waits_for(Cause.GRADIENTS)
    def _reduce_within_the_node(self, bucket: Bucket, buffer: torch.Tensor, ranges: dict[int, range]) -> list[_Shard]:
        """A range is widened until its shards are equal and aligned. It is only read, so ranges may overlap."""
        ranks, itemsize = self._by_node.ranks_in_a_node, buffer.element_size()
        if padding := padding_to_align(len(buffer), itemsize, ranks):
            buffer = torch.nn.functional.pad(buffer, (0, padding))
        shards = []
        for node, owned in ranges.items():
            start = owned.start - padding_to_align(-owned.start, itemsize, ranks)
            end = owned.stop + padding_to_align(owned.stop, itemsize, ranks)
            shards.append(_Shard(bucket, node, start, buffer.new_empty((end - start) // ranks), buffer))
            FLAT.reduce_scatter([shards[-1].tensor], [buffer[start:end]], self._by_node.within)
        return shards

    def _send_across(self, shards: list[_Shard]) -> None:
        """Takes one shard, or on two nodes one for each."""
        with switched_to(self._stream):
            (self._exchange if self._by_node.nodes == 2 else self._reduce_along_the_nodes)(shards)
        for shard in shards:
            if shard.owning_node == self._by_node.node:
                with switched_to(self._stream):
                    reduced = self._gather_within_the_node(shard)
                self._accumulate(shard.bucket, reduced)

    @waits_for(Cause.GRADIENTS)
    def _reduce_along_the_nodes(self, shards: list[_Shard]) -> None:
        (shard,), across = shards, self._by_node.across
        dist.reduce(shard.tensor, dist.get_global_rank(across, shard.owning_node), group=across)

    @waits_for(Cause.GRADIENTS)
    def _exchange(self, shards: list[_Shard]) -> None:
        """Each of two counterparts sends the shard that the other's node owns, and adds up the one that it gets."""
        here, by_owner = self._by_node.node, {shard.owning_node: shard.tensor for shard in shards}
        nothing = shards[0].tensor[:0]
        own, sent = by_owner.get(here, nothing), by_owner.get(1 - here, nothing)
        received = torch.empty_like(own)
        received_sizes, sent_sizes = [len(received)] * 2, [len(sent)] * 2
        received_sizes[here] = sent_sizes[here] = 0  # a rank sends nothing to itself
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self._by_node.across)
        own.add_(received)

    @waits_for(Cause.GRADIENTS)
    def _gather_within_the_node(self, shard: _Shard) -> torch.Tensor:
        """A new buffer is zeroed, since DeepSpeed may look for an overflow in all of a gradient."""
        end = shard.start + self._by_node.ranks_in_a_node * len(shard.tensor)
        reduced = shard.tensor.new_zeros(max(end, shard.bucket.numel)) if shard.buffer is None else shard.buffer
        FLAT.all_gather([reduced[shard.start : end]], [shard.tensor], self._by_node.within)
        return reduced[: shard.bucket.numel]
