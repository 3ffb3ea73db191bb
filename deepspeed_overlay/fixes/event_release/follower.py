# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""One rank's way through the plan for a leg. All ranks send the same. See Note [One order of calls]."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

from ..common.streams import Stream, current_stream
from .gather import gathered_bytes
from .holdings import Holdings
from .itinerary import Kind, Visit
from .meetings import Word
from .plan import Reuse
from .rounds import Rounds
from .route import Course


class Rider(Protocol):
    """Decides what becomes of this rank's copies."""

    def pass_by(self, params: list[Any], stream: Stream) -> None: ...

    def leave_plan(self) -> None: ...

    def held(self, params: Sequence[Any]) -> tuple[int, ...]: ...

    def level(self) -> None: ...


class Follower:
    """This rank's position in the agreed execution order of the phase that is open."""

    def __init__(self, course: Course, holdings: Holdings, least: Word, rounds: Rounds, rider: Rider) -> None:
        """``least`` is of the meeting that has opened the leg."""
        self.cursor = 0  # the steps that it has done
        self.stays = set(holdings.present)  # the weights that later steps count on each rank to keep
        self.has_skipped = False
        self._course = course
        self._pinned = holdings.pinned
        self._evaluating = bool(least.evaluates)
        self._slack = least.slack
        self._rounds = rounds
        self._rider = rider
        self._have = set(holdings.present)  # those, and the parked ones
        self._launched = 0
        self._skipped: set[int] = set()

    @property
    def is_at_the_end(self) -> bool:
        return self.cursor == len(self._course.itinerary.steps)

    def reuse(self, ds_id: int) -> Reuse:
        return self._course.plan.reuse(ds_id, self._course.first + self.cursor)

    def go_to(self, kind: int, ids: tuple[int, ...], stream: Stream) -> Visit | None:
        """Does the next such step, and those before it. If there is none, it does nothing."""
        if (step := self._course.itinerary.find(kind, ids, self.cursor)) is None:
            return None
        self._skip_to(step, stream)
        return self._step(stream, is_own=True)

    def has_slots(self, ds_id: int, gradients: int) -> bool:
        """Whether that many of its gradients are still to be sent."""
        slots = self._course.slots.get(ds_id, ())
        return len(slots) >= gradients and slots[-gradients] >= self._launched

    def reduce(self, only_if_ready: bool) -> None:
        """The gradients that are due before the next step."""
        launches, gradients = self._course.launches, self._rounds.gradients
        while self._launched < len(launches) and (launch := launches[self._launched]).due <= self.cursor:
            if gradients is not None and not gradients.has_ready(launch.params):
                if only_if_ready:
                    return
                self.has_skipped = True
            self._launched += 1
            self._rounds.outbox.add_reduction(launch)
            self._rounds.outbox.send(current_stream())

    def finish(self) -> None:
        self._skip_to(len(self._course.itinerary.steps), current_stream())
        self.reduce(only_if_ready=False)

    def has_sent_all(self) -> bool:
        """Whether ``finish`` would make no collective."""
        itinerary, _, first, launches, _ = self._course
        have = set(self._have)
        for step, stop in enumerate(itinerary.steps[self.cursor :], first + self.cursor):
            if stop.visit.kind == Kind.AFRESH or not have.issuperset((*stop.visit.ids, *self._prefetch(step))):
                return False
            have -= self._leaving(step) - self._rounds.states.parks
        return self._launched == len(launches)

    def has_wasted_much(self) -> bool:
        """Whether it has gathered half as much again as it has used."""
        used = wasted = 0
        for stop in self._course.itinerary.steps if self._skipped else ():
            params = (self._rounds.params[ds_id] for ds_id in stop.visit.ids)
            nbytes = sum(gathered_bytes(param) for param in params if not param.ds_persist)
            used, wasted = (used, wasted + nbytes) if stop.number in self._skipped else (used + nbytes, wasted)
        return 2 * wasted > used

    def skipped(self, trace: Sequence[Visit]) -> set[int]:
        """The numbers of the stops that this rank had no need of."""
        offered = Counter(ids for kind, ids, _ in trace if kind == Kind.GRADIENT)
        skipped = set(self._skipped)
        for stop in (stop for stops in self._course.itinerary.gradients for stop in stops):
            offered[stop.visit.ids] -= 1
            if offered[stop.visit.ids] < 0:
                skipped.add(stop.number)
        return skipped

    def _skip_to(self, step: int, stream: Stream) -> None:
        while self.cursor < step:
            self.has_skipped = True
            self._skipped.add(self._course.itinerary.steps[self.cursor].number)
            kind, ids, _ = self._step(stream, is_own=False)
            if kind != Kind.AFRESH:
                self._rider.pass_by([self._rounds.params[ds_id] for ds_id in ids], stream)

    def _step(self, stream: Stream, is_own: bool) -> Visit:
        """Sends what comes before the next step, and notes what will stay after it."""
        itinerary, _, first, *_ = self._course
        rounds, have, stays = self._rounds, self._have, self.stays
        self.reduce(only_if_ready=False)
        visit, step = itinerary.steps[self.cursor].visit, first + self.cursor
        self.cursor += 1
        needed = visit.ids
        if visit.kind == Kind.AFRESH:
            rounds.outbox.add_gather(needed, None if is_own else ())
            needed = ()
        for planned in (needed, self._prefetch(step)):
            if ids := [ds_id for ds_id in planned if ds_id not in have]:
                rounds.outbox.add_gather(ids)
                have.update(ids)
                stays.update(ids)
        leaving = self._leaving(step)
        stays.update(needed)
        stays -= leaving
        have -= leaving - rounds.states.parks
        rounds.outbox.send(stream)
        return visit

    def _prefetch(self, step: int) -> list[int]:
        """See Note [Slack]."""
        plan = self._course.plan
        put_off = plan.put_off.get(step) if step == self._course.first else None
        return put_off.ids if put_off is not None and put_off.nbytes <= self._slack else plan.prefetch[step]

    def _leaving(self, step: int) -> set[int]:
        fates = self._course.plan.fates[step]
        early = {*fates[Reuse.IN_STOCKS_PREFETCH], *(() if self._evaluating else fates[Reuse.ON_STOCK])}
        return (early - self._rounds.read_by_script).union(fates[Reuse.NONE]) - self._pinned
