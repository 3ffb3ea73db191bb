# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Which ranks own each ZeRO-1/2 gradient, and which gradients and calls make up a bucket.

Sending each slice to its owner alone takes fewer bytes than an all-reduce, but a call for each owner. NCCL reduces
along a chain of all ranks, while it can all-reduce in a tree. So across nodes a bucket is all-reduced unless it is
large enough to pay for the latency of its chains.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from deepspeed import comm as dist

from ..common.packing import RANKS_OF_A_NODE, Fit, pack, padding_to_align

# Each rank of a chain can add 20 us. On the fastest links, a chain gains that much on a tree for every 9 MB.
_LATENCY_BYTES_PER_RANK = 9 * 10**6
_WORTH_ALIGNING_BYTES = 16 * 2**20


class Span(NamedTuple):
    """A range of elements that one rank owns."""

    owner: int | None  # a rank in the weight's process group, or None for all of them
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Weight:
    """A ZeRO-1/2 weight, with the ranks that own the parts of its gradient."""

    number: int  # the same on every rank
    param: Any
    group: int  # of the optimizer
    process_group: Any
    dtype: torch.dtype  # in which it is reduced
    numel: int
    nbytes: int
    spans: list[Span]
    own: slice | None  # the part of the reduced gradient that this rank needs


def list_weights(optimizer: Any) -> list[Weight]:
    weights: list[Weight] = []
    sums_in_fp32 = optimizer.sequence_parallel_size > 1 and not predivides(optimizer)
    is_muon = "muon" in type(optimizer.optimizer).__name__.lower()
    for group, params in enumerate(optimizer.bit16_groups):
        process_group = optimizer.real_dp_process_group[group]
        rank = dist.get_rank(process_group)
        for param in filter(torch.numel, params):
            param_id, numel = optimizer.get_param_id(param), param.numel()
            owners = optimizer.param_to_partition_ids[group][param_id]
            starts = [int(optimizer.grad_start_offset[group][owner][param_id]) for owner in owners]
            spans = list(map(Span, owners, starts, [*starts[1:], numel]))
            own = next((slice(span.start, span.end) for span in spans if span.owner == rank), None)
            if is_muon and getattr(param, "use_muon", False) and len(spans) > 1:  # each owner needs all of it
                spans, own = [Span(None, 0, numel)], own and slice(0, numel)
            dtype = torch.float32 if sums_in_fp32 else optimizer.get_param_comm_dtype(param)
            nbytes = numel * dtype.itemsize
            weights.append(Weight(len(weights), param, group, process_group, dtype, numel, nbytes, spans, own))
    return weights


def predivides(optimizer: Any) -> bool:
    """Whether the config selects DeepSpeed's arithmetic with ``gradient_predivide_factor``."""
    return bool(optimizer.contiguous_gradients and not optimizer.reduce_scatter)


def latency_bytes(process_group: Any) -> int:
    """The size from which a reduce is sure to be quicker than an all-reduce. Within a node it always is."""
    ranks = int(dist.get_world_size(process_group))
    return _LATENCY_BYTES_PER_RANK * ranks if ranks > RANKS_OF_A_NODE else 0


class Bucket:
    """Gradients of one kind that lie end to end, each owner's together."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        self.weights = sorted(weights, key=_position_in_bucket)
        self.process_group = self.weights[0].process_group
        self.nbytes = sum(weight.nbytes for weight in self.weights)
        self.own: list[tuple[Weight, int]] = []  # the weights that this rank owns a part of, with their offsets
        self.spans: list[Span] = []
        self.numel = 0
        for weight in self.weights:
            self.own += [(weight, self.numel)] * (weight.own is not None)
            for owner, start, end in weight.spans:
                goes_on = self.spans and self.spans[-1].owner == owner
                self.spans.append(
                    Span(owner, self.spans.pop().start if goes_on else self.numel + start, self.numel + end)
                )
            self.numel += weight.numel
        self.calls = [call for span in self.spans for call in _aligned(span, self.weights[0].dtype.itemsize)]
        """The range of each collective, where they aren't made by node."""
        if len(self.calls) * latency_bytes(self.process_group) > self.nbytes:
            self.calls = [Span(None, 0, self.numel)]


def _aligned(span: Span, itemsize: int) -> list[Span]:
    """A long span that begins at an odd address sends its first few elements in a call of their own."""
    middle = span.start + padding_to_align(span.start, itemsize)
    if middle == span.start or (span.end - middle) * itemsize < _WORTH_ALIGNING_BYTES:
        return [span]
    return [span._replace(end=middle), span._replace(start=middle)]


def _position_in_bucket(weight: Weight) -> tuple[int, int, int]:
    first, last = weight.spans[0].owner, weight.spans[-1].owner
    return (-1, -1, weight.number) if first is None or last is None else (first, last, weight.number)


def kind_of(weight: Weight) -> tuple[torch.dtype, Any]:
    return weight.dtype, weight.process_group


def cut_into_buckets(weights: Iterable[Weight], most_bytes: int) -> list[Bucket]:
    """In the order in which they are complete. A large gradient goes alone, which saves a copy."""

    def fit(weight: Weight) -> Fit:
        return weight if 2 * weight.nbytes > most_bytes else kind_of(weight), weight.nbytes, most_bytes

    return list(map(Bucket, pack(weights, fit, by_last_item=True)))
