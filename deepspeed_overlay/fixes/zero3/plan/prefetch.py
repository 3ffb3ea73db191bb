# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""When to gather and release each ZeRO-3 weight, worked out once from the fetches of a pass.

The plan depends on those fetches and on the limits alone, never on timing, so every rank reaches the same one.
"""

import bisect
import enum
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_TYPICAL_MODULES_AHEAD = 3  # about one transformer block
_MESSAGES_TO_A_LAUNCH = 8


class Weight(NamedTuple):
    """What the planner knows of a ZeRO-3 weight."""

    id: int
    numel: int
    nbytes: int
    persistent: bool = False


class Fetch(NamedTuple):
    """The weights that one call of a module needs, in forward or in backward."""

    weights: Sequence[Weight]
    recompute: bool = False  # it is a forward that checkpointing runs in backward
    held: Collection[int] = ()  # the ids of the weights that an earlier fetch is still using


@dataclass(frozen=True)
class Limits:
    """The bounds on prefetching and on keeping weights, from the user's config and the model's sizes."""

    prefetch_bytes: int  # prefetch stops at the weight or the group that crosses this
    message_bytes: int  # small weights are copied into messages of this size, and prefetch waits for room for one
    outlier_bytes: int  # a larger weight, such as an LM head, may set the peak, so nothing is prefetched beside it
    max_live_numel: int
    max_reuse_numel: int
    stock_prefetch_numel: int = 0
    group_bytes: int = 0  # the size of the largest parameter group. Prefetch splits no fetch up to this size.

    def stock_keeps_all(self, numel: int) -> bool:
        """Whether stock leaves a model of this size gathered from its forward until its backward."""
        return numel <= min(self.max_live_numel, max(self.max_reuse_numel, self.stock_prefetch_numel))

    @property
    def launch_bytes(self) -> int:
        """Large weights share a coalesced launch up to this size. A module waits for the whole of its launch."""
        return max(min(self.prefetch_bytes // 2, _MESSAGES_TO_A_LAUNCH * self.message_bytes), self.group_bytes)


class Reuse(enum.Enum):
    """Who keeps a weight gathered for its next use, once a module has finished with it."""

    PLANNED = enum.auto()  # we do
    WITHIN_REUSE_DISTANCE = enum.auto()  # only stock does
    WITHIN_STOCKS_PREFETCH = enum.auto()  # only stock may, as its prefetch runs on to stage3_max_live_parameters
    NONE = enum.auto()


class _Gather(NamedTuple):
    """One all-gather of a weight, between the fetch that released it and the fetch that needs it."""

    weight: Weight
    needed_at: int
    released_at: int  # -1 before its first use


def auto_prefetch_bytes(module_bytes: Sequence[int]) -> int:
    """A prefetch distance for a model whose modules have these sizes. It doesn't grow with depth.

    The typical module is the median by bytes, which ignores both the many norms and the few embeddings.
    """
    sizes = sorted(module_bytes)
    running = list(itertools.accumulate(sizes))
    return _TYPICAL_MODULES_AHEAD * sizes[bisect.bisect_left(running, running[-1] / 2)] if sizes else 0


def _total_before(fetches: Sequence[Fetch], size: Callable[[Weight], int]) -> list[int]:
    """For each fetch, the size of the weights that the earlier ones use, apart from the persistent weights."""
    return [0, *itertools.accumulate(sum(size(w) for w in fetch.weights if not w.persistent) for fetch in fetches)]


class PrefetchPlan:
    """For each fetch of a pass, the weights to prefetch before it and to release after it."""

    def __init__(self, fetches: Sequence[Fetch], limits: Limits) -> None:
        self._limits = limits
        self._uses: dict[int, list[int]] = defaultdict(list)  # for each weight, the indices of its fetches
        self._kept: set[tuple[int, int]] = set()  # the weight and the fetch of each use that the next use reuses
        self._still_in_use: set[tuple[int, int]] = set()  # likewise, of each use that lasts until the next
        self._numel_before = _total_before(fetches, lambda weight: weight.numel)
        self._numel_of: dict[int, int] = {}
        self._distinct_numel_before = [0]  # as ``_numel_before``, with each weight counted at its first use only
        for weights, *_ in fetches:
            new = {w.id: w.numel for w in weights if not w.persistent and w.id not in self._numel_of}
            self._numel_of |= new
            self._distinct_numel_before.append(self._distinct_numel_before[-1] + sum(new.values()))
        self.prefetch = self._schedule(fetches, self._find_gathers(fetches))
        """For each fetch, the ids of the weights to start gathering before its module runs."""
        self.reuse_after = [self._by_reuse(fetch, done) for done, fetch in enumerate(fetches, 1)]
        """For each fetch, the ids of its own weights, by who keeps them afterwards."""

    def reuse(self, weight_id: int, fetches_done: int) -> Reuse:
        uses, limits = self._uses.get(weight_id, []), self._limits
        uses_done = bisect.bisect_left(uses, fetches_done)
        if not 0 < uses_done < len(uses):
            return Reuse.NONE
        if (last_use := (weight_id, uses[uses_done - 1])) in self._kept or last_use in self._still_in_use:
            return Reuse.PLANNED
        next_use = uses[uses_done]
        if self._numel_before[next_use] - self._numel_before[fetches_done] < limits.max_reuse_numel:
            return Reuse.WITHIN_REUSE_DISTANCE
        between = self._distinct_numel_before[next_use] - self._distinct_numel_before[fetches_done]
        is_reached = limits.stock_prefetch_numel and self._numel_of[weight_id] + between < limits.max_live_numel
        return Reuse.WITHIN_STOCKS_PREFETCH if is_reached else Reuse.NONE

    def _by_reuse(self, fetch: Fetch, fetches_done: int) -> dict[Reuse, list[int]]:
        ids: dict[Reuse, list[int]] = {reuse: [] for reuse in Reuse}
        for weight in fetch.weights:
            ids[Reuse.PLANNED if weight.persistent else self.reuse(weight.id, fetches_done)].append(weight.id)
        return ids

    def _find_gathers(self, fetches: Sequence[Fetch]) -> list[_Gather]:
        """Decides which uses find their weight still gathered. Returns a gather for each other use, in order."""
        limits, numel_before = self._limits, self._numel_before
        bytes_before = _total_before(fetches, lambda weight: weight.nbytes)

        def worth_keeping(last: int, now: int) -> bool:
            # A weight inside the prefetch distance would be gathered again at once. A recomputed one is about to
            # run backward, and releasing it would send every weight a third time.
            near = bytes_before[now] - bytes_before[last + 1] <= limits.prefetch_bytes
            allowed = numel_before[now] - numel_before[last + 1] < min(limits.max_reuse_numel, limits.max_live_numel)
            return allowed and (near or fetches[last].recompute)

        gathers = []
        for index, fetch in enumerate(fetches):
            for weight in fetch.weights:
                uses = self._uses[weight.id]
                if uses and (weight.persistent or worth_keeping(uses[-1], index)):
                    self._kept.add((weight.id, uses[-1]))
                elif uses and weight.id in fetch.held:
                    self._still_in_use.add((weight.id, uses[-1]))
                else:
                    gathers.append(_Gather(weight, index, uses[-1] if uses else -1))
                uses.append(index)
        return gathers

    def _schedule(self, fetches: Sequence[Fetch], gathers: list[_Gather]) -> list[list[int]]:
        """Starts each gather as early as the limits allow."""
        limits = self._limits
        prefetch: list[list[int]] = [[] for _ in fetches]
        arriving = [0] * len(fetches)  # the prefetched bytes, by the fetch that needs them
        is_group = [sum(weight.nbytes for weight in fetch.weights) <= limits.group_bytes for fetch in fetches]
        started = bytes_ahead = live_numel = 0
        outliers: set[int] = set()  # those that are in use, or kept for their next use

        def may_start(gather: _Gather, index: int) -> bool:
            completes_a_group = arriving[gather.needed_at] and is_group[gather.needed_at]
            has_room = bytes_ahead < limits.prefetch_bytes or completes_a_group
            return bool(has_room and live_numel < limits.max_live_numel and gather.released_at < index)

        for index, fetch in enumerate(fetches):
            while started < len(gathers) and gathers[started].needed_at <= index:  # the fetch itself gathers these
                live_numel += gathers[started].weight.numel
                started += 1
            bytes_ahead -= arriving[index]
            outliers.update(w.id for w in fetch.weights if w.nbytes > limits.outlier_bytes and not w.persistent)
            if not outliers and (bytes_ahead == 0 or bytes_ahead + limits.message_bytes <= limits.prefetch_bytes):
                while started < len(gathers) and may_start(gathers[started], index):
                    weight, needed_at, _ = gathers[started]
                    prefetch[index].append(weight.id)
                    arriving[needed_at] += weight.nbytes
                    bytes_ahead += weight.nbytes
                    live_numel += weight.numel
                    started += 1
            released = [w for w in fetch.weights if not w.persistent and (w.id, index) not in self._kept]
            live_numel -= sum(weight.numel for weight in released if (weight.id, index) not in self._still_in_use)
            outliers.difference_update(weight.id for weight in released)
        return prefetch
