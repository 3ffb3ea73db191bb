# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""One order for all that any rank has lately done in a leg of a pass. See Note [One order of calls].

It depends on the traces that it is given alone, so ranks that are given the same ones have the same itinerary.

Note [Retirement]
    Every rank pays for every stop, so one that no rank has needed for a while is left out. It keeps its place in the
    order, and each time that it comes back, it is given longer.

Note [Erratic legs]
    Ranks that all take the same branch, but another in each pass, would pay for every branch. They go in rounds
    instead, which sends only what they use, until they repeat themselves.

    Ranks that run their modules in another order in each pass would need ever more stops for each module. Once the
    itinerary has twice as many as one order needs, it is thrown away. The ranks then go in rounds, until the itinerary
    that they learn afresh has stopped growing.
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
_WASTEFUL_RUNS = 2  # in a row, that make a leg erratic
_REPEATS = 3  # that end it
_MOST_STOPS_PER_VISIT = 2


class Kind(enum.IntEnum):
    """The reason for an entry in a trace."""

    FORWARD = 0
    RECOMPUTE = 1
    BACKWARD = 2
    AFRESH = 3  # weights that were found missing between the calls of modules
    GRADIENT = 4  # of one weight, which is ready to leave


class Visit(NamedTuple):
    """One entry of a rank's trace: the weights that a module needed, or a gradient that was ready."""

    kind: int
    ids: tuple[int, ...]
    held: tuple[int, ...] = ()  # those that an earlier visit had not let go of


@dataclass(eq=False, slots=True)
class Stop:
    """One entry of the agreed execution order, with the entries that must precede it."""

    number: int
    visit: Visit
    after: set["Stop"] = field(default_factory=set)
    is_retired: bool = False
    idle: int = 0  # runs in which no rank has needed it
    patience: int = 0


class Itinerary:
    """The agreed execution order of one phase, merged from the traces of all ranks."""

    def __init__(self) -> None:
        self.steps: list[Stop] = []
        """The stops that gather, in order."""
        self.gradients: list[list[Stop]] = [[]]
        """Those that every rank has ready before each step, and after the last."""
        self._stops: list[Stop] = []
        self._alike: dict[tuple[int, tuple[int, ...]], list[Stop]] = defaultdict(list)
        self._places: dict[tuple[int, tuple[int, ...]], list[int]] = {}
        self._runs = 0
        self._unneeded: set[int] | None = None  # by this rank, in all of those
        self._wasteful_runs = self._repeats = 0
        self._last_needed: set[Stop] = set()
        self._most_visits: Counter[tuple[int, tuple[int, ...]]] = Counter()  # of each kind, in any one trace
        self._runs_to_settle = 0  # that must add no stop, after the itinerary was thrown away

    @property
    def is_erratic(self) -> bool:
        """See Note [Erratic legs]."""
        return self._wasteful_runs >= _WASTEFUL_RUNS or self._runs_to_settle > 0

    def note_waste(self, is_wasteful: bool) -> None:
        """Whether all ranks have just skipped much the same, and much of it."""
        self._wasteful_runs = self._wasteful_runs + 1 if is_wasteful else 0

    def find(self, kind: int, ids: tuple[int, ...], start: int) -> int | None:
        """The first such step from ``start`` on."""
        places = self._places.get((kind, ids), ())
        index = bisect.bisect_left(places, start)
        return places[index] if index < len(places) else None

    def learn(self, traces: Sequence[Sequence[Visit]], of_all_ranks: bool) -> None:
        """Makes each trace a part of the order. What is left of the old one has likely gone, if that is all ranks'."""
        known = len(self._stops)
        needed = {stop for trace in traces for stop in self._embed(trace)}
        if self._runs_to_settle:
            self._runs_to_settle = _REPEATS if len(self._stops) > known else self._runs_to_settle - 1
        for trace in traces:
            self._most_visits |= Counter((kind, ids) for kind, ids, _ in trace)
        if len(self._stops) > _MOST_STOPS_PER_VISIT * self._most_visits.total():  # Note [Erratic legs]
            self._stops, self._alike, self._runs_to_settle = [], defaultdict(list), _REPEATS
            needed = set()
        self._repeats, self._last_needed = self._repeats + 1 if needed == self._last_needed else 0, needed
        has_settled = self.is_erratic and self._repeats >= _REPEATS
        if has_settled or not of_all_ranks:
            self._wasteful_runs = 0
        for stop in self._stops:
            if stop in needed:
                if stop.is_retired:  # Note [Retirement]
                    stop.patience = min(4 * stop.patience or RUNS_TO_A_REVIEW, _MOST_PATIENCE)
                stop.is_retired, stop.idle = False, 0
            elif of_all_ranks and (has_settled or not stop.patience):
                stop.is_retired = True
        self._arrange()

    def retire(self, is_outdated: Callable[[Visit], bool]) -> None:
        for stop in self._stops:
            stop.is_retired |= is_outdated(stop.visit)
        self._arrange()

    def note_run(self, skipped: set[int]) -> set[int] | None:
        """Every rank calls this if any has skipped a stop. Returns those that it has needed, when a review is due."""
        self._runs += 1
        self._unneeded = skipped if self._unneeded is None else self._unneeded & skipped
        if self._runs < RUNS_TO_A_REVIEW:
            return None
        return {stop.number for stop in self._stops if not stop.is_retired} - self._unneeded

    def note_full_run(self) -> None:
        self._unneeded = set()

    def review(self, needed: Collection[int]) -> bool:
        """``needed`` is by any rank. Returns whether a stop has retired."""
        self._runs, self._unneeded = 0, None
        live = [stop for stop in self._stops if not stop.is_retired]
        for stop in live:
            stop.idle = 0 if stop.number in needed else stop.idle + RUNS_TO_A_REVIEW
            stop.is_retired = stop.idle >= max(stop.patience, 1)
        if changed := any(stop.is_retired for stop in live):
            self._arrange()
        return changed

    def _embed(self, trace: Iterable[Visit]) -> list[Stop]:
        """Each visit gets the first stop of its kind that needn't come before the last one, so no cycle forms."""
        stops: list[Stop] = []
        passed: set[Stop] = set()
        last: Stop | None = None
        searched: dict[tuple[int, tuple[int, ...]], int] = {}
        for visit in trace:
            key = visit.kind, visit.ids
            alike, index = self._alike[key], searched.get(key, 0)
            while index < len(alike) and alike[index] in passed:
                index += 1
            searched[key] = index
            if index == len(alike):
                alike.append(Stop(len(self._stops), visit))
                self._stops.append(alike[-1])
            stop = alike[index]
            if visit.held:
                stop.visit = visit._replace(held=tuple(sorted({*visit.held, *stop.visit.held})))
            if last is not None:
                stop.after.add(last)
            stops.append(stop)
            if visit.kind == Kind.GRADIENT:  # nothing waits for one
                passed.add(stop)
            else:
                last = stop
                _add_with_earlier(passed, stop)
        return stops

    def _arrange(self) -> None:
        self._runs, self._unneeded = 0, None
        self.steps, self._places = [], defaultdict(list)
        steps_done: dict[Stop, int] = {}
        for stop in _in_order([stop for stop in self._stops if stop.visit.kind != Kind.GRADIENT]):
            if not stop.is_retired:
                self._places[stop.visit.kind, stop.visit.ids].append(len(self.steps))
                self.steps.append(stop)
            steps_done[stop] = len(self.steps)
        self.gradients = [[] for _ in range(len(self.steps) + 1)]
        for stop in self._stops:
            if stop.visit.kind == Kind.GRADIENT and not stop.is_retired:
                earlier = [other for other in stop.after if not other.is_retired] or stop.after
                self.gradients[max((steps_done[other] for other in earlier), default=0)].append(stop)


def _add_with_earlier(passed: set[Stop], stop: Stop) -> None:
    todo = [stop]
    while todo:
        if (stop := todo.pop()) not in passed:
            passed.add(stop)
            todo.extend(stop.after)


def _in_order(stops: list[Stop]) -> list[Stop]:
    """Where no trace decides, modules are likely to run forward in the order in which they were made."""

    def rank(stop: Stop) -> tuple[bool, bool, int, int]:
        kind, ids, _ = stop.visit
        return not stop.is_retired, kind != Kind.AFRESH, -ids[0] if kind == Kind.BACKWARD else ids[0], stop.number

    waits_for = {stop: len(stop.after) for stop in stops}
    later: dict[Stop, list[Stop]] = defaultdict(list)
    for stop in stops:
        for earlier in stop.after:
            later[earlier].append(stop)
    free = sorted((rank(stop), stop) for stop in stops if not stop.after)
    order = []
    while free:
        order.append(heapq.heappop(free)[1])
        for stop in later[order[-1]]:
            waits_for[stop] -= 1
            if not waits_for[stop]:
                heapq.heappush(free, (rank(stop), stop))
    return order
