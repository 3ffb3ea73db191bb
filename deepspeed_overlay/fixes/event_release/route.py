# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The legs of a ZeRO-3 pass, each with its itinerary, and the plan that covers them.

A pass runs from one call of the whole model to the next. Its legs are that call, each backward, and each call of a
part of the model. A plan spans the legs of an earlier pass, so that forward keeps and prefetches weights for backward.
A pass that stops early, as evaluation does, still matches. A leg that comes out of turn has a plan of its own.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .gather import gathered_bytes
from .itinerary import Itinerary, Kind, Visit
from .launches import Launch, Packer
from .plan import GatherPlan, Limits, Reuse, Step, Weight

_MOST_LEGS = 64  # in a plan: a script that calls only parts of the model never ends its pass
_MOST_ITINERARIES = 1024
_MOST_PLANS = 256


class Place(enum.IntEnum):
    """What a rank is about to do. A call of a part of the model is ``CALL`` plus the number of that module."""

    FORWARD = 0
    BACKWARD = 1
    STEP = 2
    CALL = 3


class Leg(NamedTuple):
    """A phase of a pass that has an execution order of its own."""

    place: int
    variant: tuple[int, ...] = ()  # for what changes a leg so much that one itinerary would be a waste


class Course(NamedTuple):
    """A leg's part in a plan."""

    itinerary: Itinerary
    plan: GatherPlan
    first: int  # its first step there
    launches: list[Launch]
    slots: Mapping[int, list[int]]  # by weight, the launches that it is in


class Route:
    """The same on every rank: it changes only where they have met."""

    def __init__(self, params: Mapping[int, Any], limits: Limits, packer: Packer | None) -> None:
        self._params = params
        self._limits = limits
        self._packer = packer
        self._itineraries: dict[Leg, Itinerary] = {}
        self._planned: tuple[Leg, ...] = ()
        self._run: list[Leg] = []
        self._has_left = False
        self._plans: dict[tuple[Leg, ...], GatherPlan] = {}
        self._launches: dict[Leg, tuple[list[Launch], dict[int, list[int]]]] = {}
        self._uses: dict[tuple[Leg, ...], list[list[Any]]] = {}
        self._reused: dict[tuple[Leg, ...], set[int]] = {}

    def enter(self, leg: Leg, begins_pass: bool) -> Course:
        if begins_pass:
            self._planned = tuple(self._run) if self._has_left else self._planned
            self._run, self._has_left = [], False
        self._has_left = self._next() != leg
        legs, before = ((leg,), []) if self._has_left else (self._planned, self._run)
        first = sum(len(self._itinerary(other).steps) for other in before)
        if len(self._run) < _MOST_LEGS:
            self._run.append(leg)
        return Course(self._itinerary(leg), self._plan(legs), first, *self._launches_of(leg))

    def forward_weights(self) -> Iterator[Any] | None:
        """Those that the model's forward is expected to use, if that is known."""
        steps = self._itinerary(Leg(Place.FORWARD)).steps
        return (self._params[ds_id] for stop in steps for ds_id in stop.visit.ids) if steps else None

    def uses(self) -> list[list[Any]]:
        """The weights of each step in the plan for the pass."""
        if self._planned not in self._uses:
            self._uses = {
                self._planned: [[self._params[i] for i in visit.ids] for visit in self._visits(self._planned)]
            }
        return self._uses[self._planned]

    def reused(self) -> set[int]:
        """The weights that we or stock would keep after their first use in that plan."""
        if self._planned not in self._reused:
            plan, visits = self._plan(self._planned), list(enumerate(self._visits(self._planned)))
            firsts = {ds_id: step for step, visit in reversed(visits) for ds_id in visit.ids}
            kept = {ds_id for ds_id, step in firsts.items() if plan.reuse(ds_id, step + 1) is not Reuse.NONE}
            self._reused = {self._planned: kept}
        return self._reused[self._planned]

    def retire(self, is_outdated: Callable[[Visit], bool]) -> None:
        for itinerary in self._itineraries.values():
            itinerary.retire(is_outdated)
        self._forget_plans()

    def adopt(self, leg: Leg, itinerary: Itinerary) -> None:
        """``itinerary`` has changed."""
        self._itineraries[leg] = itinerary
        if len(self._itineraries) > _MOST_ITINERARIES:
            del self._itineraries[next(iter(self._itineraries))]
        self._forget_plans()

    def _forget_plans(self) -> None:
        self._plans, self._launches, self._uses, self._reused = {}, {}, {}, {}

    def _next(self) -> Leg | None:
        done = len(self._run)
        return None if self._has_left or done >= len(self._planned) else self._planned[done]

    def _itinerary(self, leg: Leg) -> Itinerary:
        """Asking doesn't add one, since a rank may ask alone."""
        return self._itineraries.get(leg) or Itinerary()

    def _visits(self, legs: tuple[Leg, ...]) -> list[Visit]:
        return [stop.visit for leg in legs for stop in self._itinerary(leg).steps]

    def _plan(self, legs: tuple[Leg, ...]) -> GatherPlan:
        if legs not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self._forget_plans()
            weight = functools.cache(self._weight)
            steps = [
                Step([] if kind == Kind.AFRESH else [weight(ds_id) for ds_id in ids], kind == Kind.RECOMPUTE, held)
                for kind, ids, held in self._visits(legs)
            ]
            self._plans[legs] = GatherPlan(steps, self._limits)
        return self._plans[legs]

    def _launches_of(self, leg: Leg) -> tuple[list[Launch], dict[int, list[int]]]:
        if self._packer is not None and leg not in self._launches:
            by_step = [[self._params[stop.visit.ids[0]] for stop in stops] for stops in self._itinerary(leg).gradients]
            self._launches[leg] = self._packer.pack(by_step), {}
            launches, slots = self._launches[leg]
            for number, launch in enumerate(launches):
                for ds_id in launch.ids:
                    slots.setdefault(ds_id, []).append(number)
        return self._launches.get(leg, ([], {}))

    def _weight(self, ds_id: int) -> Weight:
        param = self._params[ds_id]
        return Weight(ds_id, param.ds_numel, gathered_bytes(param), param.ds_persist)
