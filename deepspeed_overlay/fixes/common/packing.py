# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Packs tensors into buckets. Every stage cuts its all-gathers and reductions with this one function."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_ALIGNED_BYTES = 16  # NCCL copies a message element by element unless its address is a multiple of this
RANKS_OF_A_NODE = 8  # more ranks than this span nodes, where each rank of a ring adds its latency to every call

_Item = TypeVar("_Item")

Fit = tuple[Hashable, int, int]
"""An item's kind, its size, and the capacity of a bucket of that kind."""


def pack(items: Iterable[_Item], fit: Callable[[_Item], Fit], by_last_item: bool = False) -> list[list[_Item]]:
    """Puts each item in the newest bucket of its kind if there is room, and otherwise starts a bucket with it.

    The buckets are in the order of their first items, which is how a forward needs weights. With ``by_last_item`` they
    are in the order of their last items, which is how a backward completes buckets of gradients.
    """
    buckets: dict[int, list[_Item]] = {}  # by the position of the first item
    newest: dict[Hashable, tuple[int, int]] = {}  # for each kind, that position and the bucket's size
    for position, item in enumerate(items):
        kind, size, capacity = fit(item)
        first, filled = newest.get(kind, (position, 0))
        if filled + size > capacity:
            first, filled = position, 0
        newest[kind] = first, filled + size
        buckets[first] = buckets.pop(first, []) if by_last_item else buckets.get(first, [])
        buckets[first].append(item)
    return list(buckets.values())


def padding_to_align(numel: int, itemsize: int, parts: int = 1) -> int:
    """The elements to add to a message, so that each of its equal ``parts`` is a multiple of 16 bytes."""
    return -numel % (parts * _ALIGNED_BYTES // itemsize)
