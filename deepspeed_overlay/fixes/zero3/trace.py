# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Records what this rank does in a ZeRO-3 phase, and adds it to the execution order if that order missed something."""

import functools

from ..common.rank_sync import RankSync, digest
from .metadata import Status
from .plan.cursor import PlanCursor
from .plan.exec_order import ExecutionOrder, Kind, TraceEntry

_MOST_ENTRIES = 200_000  # in case a phase never ends


class Trace:
    """This rank's trace of one phase."""

    def __init__(self) -> None:
        self.has_missed = False  # whether this rank has needed something that the plan didn't have
        self._entries: list[TraceEntry] = []

    def add(self, *entries: TraceEntry) -> None:
        if len(self._entries) < _MOST_ENTRIES:
            self._entries += entries

    def add_gradients(self, ids: list[int]) -> None:
        self.add(*map(_gradient_entry, ids))

    def digest_of_modules(self) -> int:
        return digest(tuple([ids for kind, ids, _ in self._entries if kind == Kind.FORWARD]))

    def update(self, order: ExecutionOrder, cursor: PlanCursor | None, most: Status, ranks: RankSync) -> bool:
        """Every rank calls this with the result of the all-reduce that closed the phase.

        Returns whether ``order`` has changed.
        """
        if most.missed_trace:
            shared, of_all_ranks = ranks.share(self._entries if self.has_missed else None)
            traces = [[TraceEntry(kind, tuple(ids), tuple(held)) for kind, ids, held in trace] for trace in shared]
            order.learn(traces, of_all_ranks)
            return True
        if cursor is None or not most.skipped:
            order.note_full_run()
            return False
        needed = order.note_run(cursor.skipped_entries(self._entries))
        return needed is not None and order.review(ranks.union(needed))


@functools.lru_cache(maxsize=2**16)
def _gradient_entry(ds_id: int) -> TraceEntry:
    return TraceEntry(Kind.GRADIENT, (ds_id,))
