# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Launches the planned collectives of a ZeRO-3 phase, including those of the modules that this rank skips."""

from ..common.streams import Stream, current_stream
from .gradients import UnreducedGradients
from .pending import PendingCollectives
from .plan.cursor import PlanCursor
from .plan.exec_order import Kind, TraceEntry
from .release_policy import ReleasePolicy


class PlanRunner:
    """The fast path, on which a rank launches what a cursor says is due and needs no word with the other ranks."""

    def __init__(
        self, pending: PendingCollectives, gradients: UnreducedGradients | None, policy: ReleasePolicy
    ) -> None:
        self._pending = pending
        self._gradients = gradients
        self._policy = policy

    def run_to(self, cursor: PlanCursor, kind: int, ids: tuple[int, ...], stream: Stream) -> TraceEntry | None:
        """Runs the plan up to and including its next such fetch. If the plan has none, it does nothing."""
        if (distance := cursor.distance_to(kind, ids)) is None:
            return None
        self._skip(cursor, distance, stream)
        return self._fetch(cursor, stream, is_skipped=False)

    def run_to_end(self, cursor: PlanCursor) -> None:
        self._skip(cursor, cursor.fetches_left, current_stream())
        self.reduce_due(cursor, only_complete=False)

    def reduce_due(self, cursor: PlanCursor, only_complete: bool) -> None:
        """Launches the buckets that go before the next fetch. An incomplete bucket carries zeros."""
        while (bucket := cursor.due_bucket()) is not None:
            is_complete = self._gradients is not None and self._gradients.are_ready(bucket.ids)
            if only_complete and not is_complete:
                return
            cursor.next_bucket(is_complete)
            self._pending.add_reduction(bucket)
            self._pending.launch(current_stream())

    def _skip(self, cursor: PlanCursor, fetches: int, stream: Stream) -> None:
        for _ in range(fetches):
            kind, ids, _ = self._fetch(cursor, stream, is_skipped=True)
            if kind != Kind.REFETCH:
                self._policy.skip(ids, stream)

    def _fetch(self, cursor: PlanCursor, stream: Stream, is_skipped: bool) -> TraceEntry:
        self.reduce_due(cursor, only_complete=False)
        entry, gathers = cursor.next_fetch(is_skipped)
        if entry.kind == Kind.REFETCH:  # some rank has lost these weights, whatever the plan thinks it has
            self._pending.add_gather(entry.ids, wanted=() if is_skipped else None)
        for ids in gathers:
            self._pending.add_gather(ids)
        self._pending.launch(stream)
        return entry
