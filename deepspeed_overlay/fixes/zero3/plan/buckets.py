# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides which ZeRO-3 gradients share a reduce-scatter.

A large gradient is reduced from where it lies, in one coalesced launch with others of its module or group. Small
gradients wait until there are enough of them, and are copied into one message.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...common.packing import Fit, pack


class Gradient(NamedTuple):
    """What the planner knows of a weight's gradient."""

    id: int
    numel: int
    nbytes: int
    kind: Hashable  # its dtype and process group, which the gradients of a bucket share


class Bucket(NamedTuple):
    """The gradients that one launch reduces."""

    ids: list[int]
    is_copied: bool
    due: int  # how many fetches come before it


@dataclass(frozen=True)
class BucketPlanner:
    """The rules by which one optimizer's gradients are packed into buckets."""

    gradient_of: Callable[[int], Gradient]
    small_numel: int  # a smaller gradient is copied into a message
    message_numel: int  # the most that such a message takes
    launch_bytes: int  # the most that one launch of large gradients takes

    def plan(self, ready_by_fetch: Sequence[Sequence[int]]) -> list[Bucket]:
        """Takes the ids of the gradients that are ready before each fetch. Returns the buckets in the order to go."""
        ready: list[tuple[Gradient, int, int]] = []  # with its fetch, and the number of repeats before it
        seen: set[int] = set()
        repeats = 0
        for due, ids in enumerate(ready_by_fetch):
            for ds_id in ids:
                if ds_id in seen:  # two checkpointed segments share the weight, which must not be twice in a bucket
                    seen, repeats = set(), repeats + 1
                seen.add(ds_id)
                ready.append((self.gradient_of(ds_id), due, repeats))

        def fit(item: tuple[Gradient, int, int]) -> Fit:
            gradient, due, repeats = item
            if self._is_small(gradient):
                return (gradient.kind, repeats), gradient.numel, self.message_numel
            return (gradient.kind, repeats, due), gradient.nbytes, self.launch_bytes

        return [
            Bucket(sorted(gradient.id for gradient, *_ in items), self._is_small(items[0][0]), due=items[-1][1])
            for items in pack(ready, fit, by_last_item=True)
        ]

    def worth_sending(self, ids: Sequence[int]) -> list[int]:
        """The ready gradients, once there are enough of them for a request."""
        return list(ids) if sum(self.gradient_of(ds_id).numel for ds_id in ids) >= self.message_numel else []

    def _is_small(self, gradient: Gradient) -> bool:
        return gradient.numel < self.small_numel
