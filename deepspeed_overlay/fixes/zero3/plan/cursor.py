# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Steps through the plan of a phase, and says which collectives are due. All ranks get the same, in the same order."""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from .buckets import Bucket
from .exec_order import Kind, TraceEntry
from .planner import PhasePlan
from .prefetch import Reuse, Weight


class Retention(NamedTuple):
    """The reasons, beyond the plan, for which all ranks keep a weight after its use. The sets hold ids."""

    pinned: Set[int]  # no module releases these
    cached: Set[int]  # these go to the parameter cache, and so need no second gather
    read_by_script: Set[int]  # these stay for as long as stock would keep them
    is_evaluating: bool  # then every weight within the reuse distance stays, as on stock


class PlanCursor:
    """This rank's position in the plan of the phase that is open."""

    def __init__(self, plan: PhasePlan, resident: Set[int], retention: Retention) -> None:
        """``resident`` are the weights that every rank has in memory as the phase opens."""
        self.fetches_done = 0
        self.required = set(resident)  # the weights that later fetches count on every rank to keep gathered
        self.has_skipped = False  # whether this rank had no use for a fetch, or no gradient for a bucket
        self._plan = plan
        self._retention = retention
        self._resident = set(resident)  # the required weights, and the cached ones
        self._buckets_done = 0
        self._skipped: set[int] = set()  # the numbers of the order's entries

    @property
    def fetches_left(self) -> int:
        return len(self._plan.order.fetches) - self.fetches_done

    def reuse(self, ds_id: int) -> Reuse:
        return self._plan.prefetch.reuse(ds_id, self._plan.offset + self.fetches_done)

    def distance_to(self, kind: int, ids: tuple[int, ...]) -> int | None:
        """How many fetches come before the next such fetch, or None if the plan has no more of those."""
        index = self._plan.order.find(kind, ids, self.fetches_done)
        return None if index is None else index - self.fetches_done

    def next_fetch(self, is_skipped: bool) -> tuple[TraceEntry, list[Sequence[int]]]:
        """Moves past a fetch. Returns it, and the all-gathers to launch for it: its own, and then the prefetch."""
        entry, index = self._plan.order.fetches[self.fetches_done], self._plan.offset + self.fetches_done
        self.fetches_done += 1
        if is_skipped:
            self.has_skipped = True
            self._skipped.add(entry.number)
        needed = () if entry.traced.kind == Kind.REFETCH else entry.traced.ids
        gathers: list[Sequence[int]] = []
        for planned in (needed, self._plan.prefetch.prefetch[index]):
            if ids := [ds_id for ds_id in planned if ds_id not in self._resident]:
                gathers.append(ids)
                self._resident.update(ids)
                self.required.update(ids)
        released = self._released_after(index)
        self.required.update(needed)
        self.required -= released
        self._resident -= released - self._retention.cached
        return entry.traced, gathers

    def due_bucket(self) -> Bucket | None:
        """The next bucket, if it goes before the next fetch."""
        buckets, done = self._plan.buckets, self._buckets_done
        return buckets[done] if done < len(buckets) and buckets[done].due <= self.fetches_done else None

    def next_bucket(self, is_complete: bool) -> None:
        self._buckets_done += 1
        self.has_skipped |= not is_complete

    def has_buckets_for(self, ds_id: int, gradients: int) -> bool:
        """Whether the buckets that are yet to go have room for that many of this weight's gradients."""
        indices = self._plan.buckets_of.get(ds_id, ())
        return len(indices) >= gradients and indices[-gradients] >= self._buckets_done

    def has_sent_all(self) -> bool:
        """Whether the rest of the plan makes no collective."""
        plan, resident = self._plan, set(self._resident)
        for index, entry in enumerate(plan.order.fetches[self.fetches_done :], plan.offset + self.fetches_done):
            kind, ids, _ = entry.traced
            if kind == Kind.REFETCH or not resident.issuperset((*ids, *plan.prefetch.prefetch[index])):
                return False
            resident -= self._released_after(index) - self._retention.cached
        return self._buckets_done == len(plan.buckets)

    def has_wasted_much(self, weight_of: Callable[[int], Weight]) -> bool:
        """Whether this rank has gathered half as much again as it has used."""
        used = wasted = 0
        for entry in self._plan.order.fetches if self._skipped else ():
            nbytes = sum(weight.nbytes for weight in map(weight_of, entry.traced.ids) if not weight.persistent)
            used, wasted = (used, wasted + nbytes) if entry.number in self._skipped else (used + nbytes, wasted)
        return 2 * wasted > used

    def skipped_entries(self, trace: Sequence[TraceEntry]) -> set[int]:
        """The numbers of the order's entries that this rank, whose trace is given, had no need of."""
        produced = Counter(ids for kind, ids, _ in trace if kind == Kind.GRADIENT)
        skipped = set(self._skipped)
        for entry in (entry for entries in self._plan.order.gradients for entry in entries):
            produced[entry.traced.ids] -= 1
            if produced[entry.traced.ids] < 0:
                skipped.add(entry.number)
        return skipped

    def _released_after(self, index: int) -> set[int]:
        by_reuse, retention = self._plan.prefetch.reuse_after[index], self._retention
        kept_only_by_stock = set(by_reuse[Reuse.WITHIN_STOCKS_PREFETCH])
        if not retention.is_evaluating:
            kept_only_by_stock.update(by_reuse[Reuse.WITHIN_REUSE_DISTANCE])
        return (kept_only_by_stock - retention.read_by_script).union(by_reuse[Reuse.NONE]) - retention.pinned
