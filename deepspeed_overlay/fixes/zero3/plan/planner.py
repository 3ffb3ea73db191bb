# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Divides a ZeRO-3 pass into phases, each with its execution order, and plans the collectives of each.

A pass runs from one call of the whole model to the next. Its phases are that call, each backward, and each call of a
part of the model from outside it. A prefetch plan spans the phases of an earlier pass, so that forward keeps and
prefetches weights for backward. A pass that stops early, as evaluation does, still matches that plan. A phase that
comes out of turn gets a plan of its own.
"""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .buckets import Bucket, BucketPlanner
from .exec_order import ExecutionOrder, Kind, TraceEntry
from .prefetch import Fetch, Limits, PrefetchPlan, Reuse, Weight

_MOST_PHASES = 64  # in a plan. A script that calls only parts of the model never ends its pass.
_MOST_ORDERS = 1024
_MOST_PLANS = 256


class Phase(enum.IntEnum):
    """What a rank is doing. A call of a part of the model is ``CALL`` plus the index of that module."""

    FORWARD = 0
    BACKWARD = 1
    STEP = 2
    CALL = 3


class PhaseKey(NamedTuple):
    """Identifies the phases that share an execution order."""

    phase: int
    variant: tuple[int, ...] = ()  # whatever changes a phase so much that one order for both would be a waste


class PhasePlan(NamedTuple):
    """All the collectives of one phase."""

    key: PhaseKey
    order: ExecutionOrder
    prefetch: PrefetchPlan
    offset: int  # the index in ``prefetch`` of this phase's first fetch
    buckets: list[Bucket]
    buckets_of: Mapping[int, list[int]]  # for each weight, the indices of the buckets that reduce its gradient


@dataclass
class _Derived:
    """What has been worked out from the execution orders since one of them last changed."""

    prefetch: dict[tuple[PhaseKey, ...], PrefetchPlan] = field(default_factory=dict)
    buckets: dict[PhaseKey, tuple[list[Bucket], dict[int, list[int]]]] = field(default_factory=dict)
    fetched_ids: dict[tuple[PhaseKey, ...], list[tuple[int, ...]]] = field(default_factory=dict)
    reused_ids: dict[tuple[PhaseKey, ...], set[int]] = field(default_factory=dict)


class Planner:
    """The execution orders and plans of one engine. All ranks change it together, so it is the same on each."""

    def __init__(self, weight_of: Callable[[int], Weight], limits: Limits, buckets: BucketPlanner | None) -> None:
        """An engine that doesn't train has no ``buckets``."""
        self.limits = limits
        self._weight_of = weight_of
        self._bucket_planner = buckets
        self._orders: dict[PhaseKey, ExecutionOrder] = {}
        self._expected: tuple[PhaseKey, ...] = ()  # the phases of a pass
        self._so_far: list[PhaseKey] = []  # the phases of this pass
        self._is_unexpected = False  # whether this pass has had a phase out of turn
        self._derived = _Derived()

    def enter(self, key: PhaseKey, begins_pass: bool) -> PhasePlan:
        if begins_pass:
            self._expected = tuple(self._so_far) if self._is_unexpected else self._expected
            self._so_far, self._is_unexpected = [], False
        done = len(self._so_far)
        self._is_unexpected |= self._expected[done : done + 1] != (key,)
        keys, earlier = ((key,), []) if self._is_unexpected else (self._expected, self._so_far)
        offset = sum(len(self._order(other).fetches) for other in earlier)
        if done < _MOST_PHASES:
            self._so_far.append(key)
        return PhasePlan(key, self._order(key), self._prefetch_plan(keys), offset, *self._buckets(key))

    def forward_ids(self) -> list[int]:
        """The weights that the model's forward is expected to use. It is empty until that is known."""
        return [ds_id for entry in self._order(PhaseKey(Phase.FORWARD)).fetches for ds_id in entry.traced.ids]

    def fetched_ids(self) -> list[tuple[int, ...]]:
        """The weights of each fetch of the expected pass. It is one and the same list until the plan changes."""
        if self._expected not in self._derived.fetched_ids:
            self._derived.fetched_ids = {self._expected: [entry.ids for entry in self._fetches(self._expected)]}
        return self._derived.fetched_ids[self._expected]

    def reused_ids(self) -> set[int]:
        """The weights that we or stock would keep after their first use in the expected pass."""
        if self._expected not in self._derived.reused_ids:
            plan, fetches = self._prefetch_plan(self._expected), list(enumerate(self.fetched_ids()))
            first_uses = {ds_id: index for index, ids in reversed(fetches) for ds_id in ids}
            reused = {ds_id for ds_id, index in first_uses.items() if plan.reuse(ds_id, index + 1) is not Reuse.NONE}
            self._derived.reused_ids = {self._expected: reused}
        return self._derived.reused_ids[self._expected]

    def buckets_for(self, ids: Sequence[int]) -> list[Bucket]:
        """The buckets for gradients that are reduced on demand."""
        return [] if self._bucket_planner is None else self._bucket_planner.plan([ids])

    def worth_sending(self, ids: Sequence[int]) -> list[int]:
        """Those of the ready gradients that are worth a request of their own."""
        return [] if self._bucket_planner is None else self._bucket_planner.worth_sending(ids)

    def retire(self, is_outdated: Callable[[TraceEntry], bool]) -> None:
        for order in self._orders.values():
            order.retire(is_outdated)
        self._derived = _Derived()

    def replan(self, changed: PhasePlan) -> None:
        """The execution order of ``changed`` has learned or retired an entry."""
        self._orders[changed.key] = changed.order
        if len(self._orders) > _MOST_ORDERS:
            del self._orders[next(iter(self._orders))]
        self._derived = _Derived()

    def _order(self, key: PhaseKey) -> ExecutionOrder:
        """Asking for an order doesn't add it, since one rank may ask alone."""
        return self._orders.get(key) or ExecutionOrder()

    def _fetches(self, keys: tuple[PhaseKey, ...]) -> list[TraceEntry]:
        return [entry.traced for key in keys for entry in self._order(key).fetches]

    def _prefetch_plan(self, keys: tuple[PhaseKey, ...]) -> PrefetchPlan:
        if keys not in self._derived.prefetch:
            if len(self._derived.prefetch) >= _MOST_PLANS:
                self._derived.prefetch.clear()
            weight_of = functools.cache(self._weight_of)
            fetches = [
                Fetch([] if kind == Kind.REFETCH else list(map(weight_of, ids)), kind == Kind.RECOMPUTE, held)
                for kind, ids, held in self._fetches(keys)
            ]
            self._derived.prefetch[keys] = PrefetchPlan(fetches, self.limits)
        return self._derived.prefetch[keys]

    def _buckets(self, key: PhaseKey) -> tuple[list[Bucket], dict[int, list[int]]]:
        if self._bucket_planner is not None and key not in self._derived.buckets:
            buckets = self._bucket_planner.plan(self._gradients_by_fetch(self._order(key)))
            buckets_of: dict[int, list[int]] = {}
            for index, bucket in enumerate(buckets):
                for ds_id in bucket.ids:
                    buckets_of.setdefault(ds_id, []).append(index)
            self._derived.buckets[key] = buckets, buckets_of
        return self._derived.buckets.get(key, ([], {}))

    def _gradients_by_fetch(self, order: ExecutionOrder) -> list[list[int]]:
        """The ids of the gradients to reduce before each fetch, and after the last.

        Nothing is prefetched beside an outlier, such as an LM head. If a norm's fetch comes next, the outlier's
        gradient waits for it. That holds no more memory, and the next block's all-gather goes ahead of the reduction.
        """
        ready = [[entry.traced.ids[0] for entry in entries] for entries in order.gradients]
        for index, fetch in reversed(list(enumerate(order.fetches))):
            has_outlier = any(self._weight_of(ds_id).nbytes > self.limits.outlier_bytes for ds_id in ready[index])
            if has_outlier and all(self._weight_of(ds_id).persistent for ds_id in fetch.traced.ids):
                ready[index : index + 2] = [], ready[index] + ready[index + 1]
        return ready
