# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Reduces ZeRO-1/2 gradients within each node first, so that a node sends only its sum of what other nodes own.

The part of a bucket that one node owns takes three steps. Every node reduce-scatters it among its ranks. Each rank's
share is then reduced to the rank's counterpart in the owning node, so all ranks drive the slow link together. The
owning node all-gathers the shares.

Note [Both directions at once]
    Partitions follow the model's order. On two nodes, the first half of a backward would thus send only to the second
    node, and the second half only to the first. So shares wait, in the memory that stock's bucket would take, for a
    share that goes the other way. Which shares wait follows from the buckets alone, and is the same on every rank.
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


class _Share(NamedTuple):
    """This rank's share of its node's sum, for the part of a bucket that one node owns."""

    bucket: Bucket
    owning_node: int
    start: int  # of that part in the bucket
    tensor: torch.Tensor


class ByNodeSender(BucketSender):
    """The reduction stream of a ZeRO-1/2 optimizer whose nodes are joined by a slow link."""

    def __init__(
        self,
        optimizer: Any,
        stream: Stream,
        accumulated: AccumulatedGradients,
        budget: ReduceBudget | None,
        nodes: ByNode,
        most_waiting_bytes: int,
    ) -> None:
        super().__init__(optimizer, stream, accumulated, budget)
        self._nodes = nodes
        self._ordered_groups += [nodes.within, nodes.across]
        self._most_waiting_bytes = most_waiting_bytes
        self._waiting: list[_Share] = []  # all for one node

    def send_the_rest(self, backward_communicates: bool) -> None:
        if self._waiting:
            with self._launching(backward_communicates):
                while self._waiting:
                    self._send_across([self._waiting.pop()])

    def _launch(self, bucket: Bucket, buffer: torch.Tensor) -> None:
        if not (parts := self._parts_by_node(bucket)):
            super()._launch(bucket, buffer)
            return
        with switched_to(self._stream):
            shares = self._reduce_within_the_node(bucket, buffer, parts)
        self._let_go(buffer, bucket.nbytes)
        for share in shares:  # Note [Both directions at once]
            if self._waiting and self._waiting[-1].owning_node != share.owning_node:
                self._send_across([self._waiting.pop(), share])
            elif sum(each.tensor.nbytes for each in (*self._waiting, share)) <= self._most_waiting_bytes:
                self._waiting.append(share)
            else:
                self._send_across([share])

    def _parts_by_node(self, bucket: Bucket) -> dict[int, range]:
        """The range of ``bucket`` that covers each node's spans. There are none if it is better sent flat."""
        parts: dict[int, range] = {}
        for owner, start, end in bucket.spans if self._nodes.serves(bucket.process_group) else ():
            if owner is None:
                return {}
            node = owner // self._nodes.ranks_in_a_node
            parts[node] = range(parts[node].start if node in parts else start, end)
        latency_bytes = _LATENCY_BYTES_PER_NODE * (self._nodes.nodes - 2)
        return parts if len(parts) * latency_bytes <= bucket.nbytes else {}

    @waits_for(Cause.GRADIENTS)
    def _reduce_within_the_node(self, bucket: Bucket, buffer: torch.Tensor, parts: dict[int, range]) -> list[_Share]:
        """A part is widened until its shares are equal and aligned. ``buffer`` is only read, so parts may overlap."""
        ranks, itemsize = self._nodes.ranks_in_a_node, buffer.element_size()
        if padding := padding_to_align(len(buffer), itemsize, ranks):
            buffer = torch.nn.functional.pad(buffer, (0, padding))
        shares = []
        for node, part in parts.items():
            start = part.start - padding_to_align(-part.start, itemsize, ranks)
            end = part.stop + padding_to_align(part.stop, itemsize, ranks)
            shares.append(_Share(bucket, node, start, buffer.new_empty((end - start) // ranks)))
            FLAT.reduce_scatter([shares[-1].tensor], [buffer[start:end]], self._nodes.within)
        return shares

    def _send_across(self, shares: list[_Share]) -> None:
        """Takes one share, or on two nodes one for each."""
        own = next((share for share in shares if share.owning_node == self._nodes.node), None)
        with switched_to(self._stream):
            (self._exchange if self._nodes.nodes == 2 else self._reduce_along_the_nodes)(shares)
            reduced = None if own is None else self._gather_within_the_node(own)
        if own is not None and reduced is not None:
            self._accumulate(own.bucket, reduced)

    @waits_for(Cause.GRADIENTS)
    def _reduce_along_the_nodes(self, shares: list[_Share]) -> None:
        ((_, node, _, tensor),) = shares
        dist.reduce(tensor, dist.get_global_rank(self._nodes.across, node), group=self._nodes.across)

    @waits_for(Cause.GRADIENTS)
    def _exchange(self, shares: list[_Share]) -> None:
        """Each of two counterparts sends the share that the other's node owns, and adds up the one that it gets."""
        here, there = self._nodes.node, 1 - self._nodes.node
        tensors = dict.fromkeys((here, there), shares[0].tensor[:0]) | {s.owning_node: s.tensor for s in shares}
        received = torch.empty_like(tensors[here])
        from_each, to_each = ([len(t) * (node == there) for node in range(2)] for t in (received, tensors[there]))
        dist.all_to_all_single(received, tensors[there], from_each, to_each, group=self._nodes.across)
        tensors[here].add_(received)

    @waits_for(Cause.GRADIENTS)
    def _gather_within_the_node(self, share: _Share) -> torch.Tensor:
        """The rest of the bucket is zeros, since DeepSpeed may look for an overflow in all of a gradient."""
        end = share.start + self._nodes.ranks_in_a_node * len(share.tensor)
        reduced = share.tensor.new_zeros(max(end, share.bucket.numel))
        FLAT.all_gather([reduced[share.start : end]], [share.tensor], self._nodes.within)
        return reduced[: share.bucket.numel]
