# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The execution order of one phase: a single sequence that contains every rank's recent traces.

The order depends only on the traces that it is given, so ranks that are given the same traces have the same order.

Note [Retired entries]
    Every rank pays for every entry, so an entry that no rank has needed for a while is left out. It keeps its position
    in the order, and each time that it is needed again it is given longer before it retires.

Note [Erratic phases]
    Ranks that all take the same branch, but another in each pass, would pay for every branch. They fetch on demand
    instead, which sends only what they use, until they repeat themselves.

    Ranks that run their modules in another order in each pass would need ever more entries for each module. Once the
    order has twice as many entries as one trace needs, it is thrown away. The ranks then fetch on demand, until the
    order that they learn afresh has stopped growing.
"""

import bisect
import enum
import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

RUNS_TO_A_REVIEW = 8
_MOST_PATIENCE = 128
_WASTEFUL_RUNS = 2  # in a row, which make a phase erratic
_REPEATS = 3  # of the same trace, after which it no longer is
_MOST_ENTRIES_PER_USE = 2


class Kind(enum.IntEnum):
    """The reason for an entry in a trace. Every kind but the last is a fetch."""

    FORWARD = 0
    RECOMPUTE = 1  # a forward that checkpointing runs in backward
    BACKWARD = 2
    REFETCH = 3  # weights that were found missing in the middle of a module's call, or outside any
    GRADIENT = 4  # one weight's gradient is ready to be reduced


class TraceEntry(NamedTuple):
    """One thing that a rank did: it fetched a module's weights, or finished a gradient."""

    kind: int
    ids: tuple[int, ...]  # the ds_id of each weight
    held: tuple[int, ...] = ()  # those that an earlier fetch was still using


@dataclass(eq=False, slots=True)
class OrderEntry:
    """One entry of the execution order, with the entries that must precede it."""

    number: int
    traced: TraceEntry
    after: set["OrderEntry"] = field(default_factory=set)
    is_retired: bool = False
    idle_runs: int = 0  # in which no rank has needed it
    patience: int = 0  # the idle runs after which it retires


_Key = tuple[int, tuple[int, ...]]  # a trace entry's kind and ids


class ExecutionOrder:
    """The agreed execution order of one phase."""

    def __init__(self) -> None:
        self.fetches: list[OrderEntry] = []
        self.gradients: list[list[OrderEntry]] = [[]]
        """For each fetch, the gradients that every rank has ready by then. The last list follows the last fetch."""
        self._entries: list[OrderEntry] = []
        self._entries_by_key: dict[_Key, list[OrderEntry]] = defaultdict(list)
        self._fetch_indices: dict[_Key, list[int]] = {}
        # See Note [Retired entries].
        self._runs_since_review = 0
        self._always_skipped: set[int] | None = None  # by this rank, in all of those runs
        # See Note [Erratic phases].
        self._wasteful_runs = self._repeats = 0
        self._last_needed: set[OrderEntry] = set()
        self._most_uses: Counter[_Key] = Counter()  # in any one trace
        self._runs_to_settle = 0  # that must add no entry, after the order was thrown away

    @property
    def is_erratic(self) -> bool:
        """See Note [Erratic phases]."""
        return self._wasteful_runs >= _WASTEFUL_RUNS or self._runs_to_settle > 0

    def note_waste(self, is_wasteful: bool) -> None:
        """``is_wasteful`` says that all ranks have just run the same modules, and skipped much of the order."""
        self._wasteful_runs = self._wasteful_runs + 1 if is_wasteful else 0

    def find(self, kind: int, ids: tuple[int, ...], start: int) -> int | None:
        """The index of the first such fetch from ``start`` on."""
        indices = self._fetch_indices.get((kind, ids), ())
        found = bisect.bisect_left(indices, start)
        return indices[found] if found < len(indices) else None

    def learn(self, traces: Sequence[Sequence[TraceEntry]], of_all_ranks: bool) -> None:
        """Makes each trace a subsequence of the order. If all ranks had one trace, the other entries retire."""
        known = len(self._entries)
        needed = {entry for trace in traces for entry in self._merge(trace)}
        if self._runs_to_settle:
            self._runs_to_settle = _REPEATS if len(self._entries) > known else self._runs_to_settle - 1
        for trace in traces:
            self._most_uses |= Counter((kind, ids) for kind, ids, _ in trace)
        if len(self._entries) > _MOST_ENTRIES_PER_USE * self._most_uses.total():  # Note [Erratic phases]
            self._entries, self._entries_by_key, self._runs_to_settle = [], defaultdict(list), _REPEATS
            needed = set()
        self._repeats, self._last_needed = self._repeats + 1 if needed == self._last_needed else 0, needed
        has_settled = self.is_erratic and self._repeats >= _REPEATS
        if has_settled or not of_all_ranks:
            self._wasteful_runs = 0
        for entry in self._entries:
            if entry in needed:
                if entry.is_retired:  # Note [Retired entries]
                    entry.patience = min(4 * entry.patience or RUNS_TO_A_REVIEW, _MOST_PATIENCE)
                entry.is_retired, entry.idle_runs = False, 0
            elif of_all_ranks and (has_settled or not entry.patience):
                entry.is_retired = True
        self._arrange()

    def retire(self, is_outdated: Callable[[TraceEntry], bool]) -> None:
        for entry in self._entries:
            entry.is_retired |= is_outdated(entry.traced)
        self._arrange()

    def note_run(self, skipped: set[int]) -> set[int] | None:
        """Every rank calls this after a run in which any has skipped an entry, with the numbers that it has skipped.

        When a review is due, it returns the numbers of the entries that this rank has needed since the last one.
        """
        self._runs_since_review += 1
        self._always_skipped = skipped if self._always_skipped is None else self._always_skipped & skipped
        if self._runs_since_review < RUNS_TO_A_REVIEW:
            return None
        return {entry.number for entry in self._entries if not entry.is_retired} - self._always_skipped

    def note_full_run(self) -> None:
        self._always_skipped = set()

    def review(self, needed: Collection[int]) -> bool:
        """``needed`` has the numbers of the entries that any rank has needed. Returns whether an entry has retired."""
        self._runs_since_review, self._always_skipped = 0, None
        live = [entry for entry in self._entries if not entry.is_retired]
        for entry in live:
            entry.idle_runs = 0 if entry.number in needed else entry.idle_runs + RUNS_TO_A_REVIEW
            entry.is_retired = entry.idle_runs >= max(entry.patience, 1)
        if changed := any(entry.is_retired for entry in live):
            self._arrange()
        return changed

    def _merge(self, trace: Iterable[TraceEntry]) -> list[OrderEntry]:
        """Matches each trace entry to the first such entry that needn't precede the last match, so no cycle forms."""
        matches: list[OrderEntry] = []
        passed: set[OrderEntry] = set()
        last_fetch: OrderEntry | None = None
        searched: dict[_Key, int] = {}
        for traced in trace:
            key = traced.kind, traced.ids
            candidates, index = self._entries_by_key[key], searched.get(key, 0)
            while index < len(candidates) and candidates[index] in passed:
                index += 1
            searched[key] = index
            if index == len(candidates):
                candidates.append(OrderEntry(len(self._entries), traced))
                self._entries.append(candidates[-1])
            entry = candidates[index]
            if traced.held:
                entry.traced = traced._replace(held=tuple(sorted({*traced.held, *entry.traced.held})))
            if last_fetch is not None:
                entry.after.add(last_fetch)
            matches.append(entry)
            if traced.kind == Kind.GRADIENT:  # nothing has to follow a gradient
                passed.add(entry)
            else:
                last_fetch = entry
                _add_with_predecessors(passed, entry)
        return matches

    def _arrange(self) -> None:
        """Derives ``fetches`` and ``gradients`` from the entries."""
        self._runs_since_review, self._always_skipped = 0, None
        self.fetches, self._fetch_indices = [], defaultdict(list)
        fetches_done: dict[OrderEntry, int] = {}
        for entry in _sorted_topologically([e for e in self._entries if e.traced.kind != Kind.GRADIENT]):
            if not entry.is_retired:
                self._fetch_indices[entry.traced.kind, entry.traced.ids].append(len(self.fetches))
                self.fetches.append(entry)
            fetches_done[entry] = len(self.fetches)
        self.gradients = [[] for _ in range(len(self.fetches) + 1)]
        for entry in self._entries:
            if entry.traced.kind == Kind.GRADIENT and not entry.is_retired:
                earlier = [other for other in entry.after if not other.is_retired] or entry.after
                self.gradients[max((fetches_done[other] for other in earlier), default=0)].append(entry)


def _add_with_predecessors(passed: set[OrderEntry], entry: OrderEntry) -> None:
    todo = [entry]
    while todo:
        if (entry := todo.pop()) not in passed:
            passed.add(entry)
            todo.extend(entry.after)


def _sorted_topologically(entries: list[OrderEntry]) -> list[OrderEntry]:
    """Where no trace decides, modules are likely to run forward in the order in which they were made."""

    def priority(entry: OrderEntry) -> tuple[bool, bool, int, int]:
        kind, ids, _ = entry.traced
        return not entry.is_retired, kind != Kind.REFETCH, -ids[0] if kind == Kind.BACKWARD else ids[0], entry.number

    predecessors_left = {entry: len(entry.after) for entry in entries}
    successors: dict[OrderEntry, list[OrderEntry]] = defaultdict(list)
    for entry in entries:
        for earlier in entry.after:
            successors[earlier].append(entry)
    free = sorted((priority(entry), entry) for entry in entries if not entry.after)
    order = []
    while free:
        order.append(heapq.heappop(free)[1])
        for entry in successors[order[-1]]:
            predecessors_left[entry] -= 1
            if not predecessors_left[entry]:
                heapq.heappush(free, (priority(entry), entry))
    return order
