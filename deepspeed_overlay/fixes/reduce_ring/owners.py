# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Sends each slice of a ZeRO-1/2 bucket to the rank that owns it, where DeepSpeed would send it to all.

That halves the bytes, but takes a call per owner, and a call's latency grows with the ranks. So a slice goes alone
only if the pass that this saves outweighs the call. The others share one all-reduce.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from deepspeed import comm as dist

Slice = tuple[Any, ...]
"""As DeepSpeed lists them: the owner or owners, the gradients, and in later releases where else to add the result."""

_RANKS_OF_A_NODE = 8  # among which a call is too quick to count
_LATENCY_BYTES_PER_RANK = 2**20  # what a fast link carries while a call passes one more rank


def latency_bytes(group: Any) -> int:
    """What one more collective costs, as the bytes that the link could have carried instead."""
    return _LATENCY_BYTES_PER_RANK * max(0, int(dist.get_world_size(group)) - _RANKS_OF_A_NODE)


def reduce_to_owners(
    optimizer: Any, slices: Sequence[Slice], dtype: torch.dtype, process_group: Any = None, **options: Any
) -> list[Slice]:
    """Returns the slices that are left to all-reduce. ``options`` are those of DeepSpeed's calls."""
    group = process_group or optimizer.dp_process_group
    by_owner: dict[int | None, list[Slice]] = defaultdict(list)
    for piece in slices:
        by_owner[_only_owner(piece)].append(piece)
    least = latency_bytes(group) if len(by_owner) > 1 else 0
    alone = {
        owner: pieces
        for owner, pieces in by_owner.items()
        if owner is not None and sum(piece[1].numel() for piece in pieces) * dtype.itemsize >= least
    }
    for owner, pieces in alone.items():
        _, gradients, *sums = map(list, zip(*pieces, strict=True))
        outputs = {"output_bucket": sums[0]} if sums else {}
        optimizer.allreduce_no_retain(gradients, dtype, rank=owner, process_group=group, **outputs, **options)
    return [piece for piece in slices if _only_owner(piece) not in alone]


def _only_owner(piece: Slice) -> int | None:
    """Muon needs the whole of a weight's gradient on each rank that owns a part."""
    owners = piece[0] if isinstance(piece[0], frozenset) else [piece[0]]
    return next(iter(owners)) if len(owners) == 1 else None
