# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Takes all ranks through each leg of a ZeRO-3 pass with the same collectives, whichever modules each of them runs.

Note [One order of calls]
    What a rank sends depends only on what all have agreed: the leg's itinerary, and their holdings as it opened. It
    never depends on the modules that this rank runs, or on the copies that it has. So:

    - A rank makes every gather and reduction of the itinerary, in order. For a step that it skips it gathers all the
      same, and for a gradient that it lacks it gives zeros. If it has a weight already, it drops the new copy.
    - A rank that needs something else strays. It first makes all the calls that are left, and then asks for what it
      needs. See Note [Rounds]. The others find that out as the leg closes, and all add its trace to the itinerary.
    - Between legs no rank sends anything without a meeting.

Note [Small models]
    Stock leaves a model that fits its reuse distance gathered from a forward until the backward. Further forwards then
    make no collective, so scripts make them on one rank alone. We keep such a model just as long.

Note [Silent calls]
    A call that finds its weights gathered opens no leg, and leaves them so. Stock makes no collective there either, so
    scripts make such calls on one rank alone. If several ranks then call different parts, they are served in rounds.

Note [Leaving word]
    A forward may raise on one rank after its last gather, as in the loss, and the script may then have the ranks vote
    to skip the batch. The others are at the closing meeting, which must go before that vote. So a rank with nothing
    else to send leaves its word there. It doesn't wait, since the others may never come, and the error wouldn't show.
    Nor can it join in what follows a meeting, so the ranks learn nothing from that leg. It leaves no word if
    the others may have a collective of the model's still to make, which the script's handler may then make too.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from ..common.consensus import Consensus
from ..common.streams import Stream, current_stream
from ..common.torch_private import OutOfMemoryError, count_collectives, in_backward
from .follower import Follower, Rider
from .gather import gathered_bytes
from .holdings import Holdings
from .itinerary import Itinerary, Kind, Visit
from .meetings import Minutes, Word, digest
from .plan import Limits, Reuse
from .rounds import Rounds
from .route import Course, Leg, Place, Route

_LONGEST_TRACE = 200_000


class Convoy:
    """The coordinator of one engine. It opens each phase, follows the agreed order, and serves trace misses."""

    rider: Rider

    def __init__(self, rounds: Rounds, consensus: Consensus, limits: Limits) -> None:
        self.rounds = rounds
        self.route = Route(rounds.params, limits, None if rounds.gradients is None else rounds.gradients.packer)
        self.place: int | None = None  # of the leg that is open
        self.on_plan = False
        self.stays: set[int] = set()  # the weights that this rank must keep for now
        self.is_uneven = False  # whether ranks have ever run different modules
        self.has_learned = False  # until the schedule resets it
        self._consensus = consensus
        self._limits = limits
        self._model_communicates = False  # whether a leg has had collectives other than ours
        self._ends_in_collective = False  # whether a forward has had one after its last gather
        self._small_model: frozenset[int] = frozenset()  # the weights that its forward uses, if they are few
        self._begins_pass = False
        self._backwards = 0  # since the last forward
        self._stock_keeps: set[int] | None = None  # in a pass that goes in rounds from its start
        # From a meeting until its leg starts.
        self._minutes: Minutes | None = None
        self._holdings = Holdings()
        # Of the latest leg.
        self._unclosed: int | None = None  # its place, even if it has been abandoned
        self._joint: tuple[Leg, Course] | None = None  # unless only some ranks are in it
        self._follower: Follower | None = None  # unless this rank has left the plan
        self._trace: list[Visit] = []
        self._strayed = self._hooked = False
        self._stray_bytes = 0
        self._collectives: int | None = None  # that this rank had begun when its last request was served

    @property
    def keeps_model(self) -> bool:
        """See Note [Small models]."""
        return bool(self._small_model)

    @property
    def is_joint(self) -> bool:
        """Whether all ranks are in the latest leg."""
        return self._joint is not None

    def begin_pass(self) -> None:
        self._begins_pass = True

    def meet(self, word: Word) -> Minutes | None:
        """As ``Rounds.open``. Except for the optimizer's step, ``start`` follows."""
        self.close()
        params = self.rounds.params
        self._holdings = Holdings.of(params, self.rounds.states)
        frozen = frozenset([ds_id for ds_id, param in params.items() if not param.requires_grad])
        word = word._replace(holdings=digest(self._holdings), frozen=digest(frozen), begins_pass=self._begins_pass)
        self._minutes, self._joint, self._follower = self.rounds.open(word), None, None
        if self._minutes is None:
            self._begins_pass &= word.place != Place.FORWARD  # the other ranks are still in theirs
            return None
        most = self._minutes.most
        if word.place != Place.BACKWARD or most.begins_pass:
            self._backwards = 0
        if word.place != Place.STEP:
            leg = Leg(word.place)
            if word.place == Place.BACKWARD:
                leg = Leg(word.place, (self._backwards, most.frozen, most.accumulates, most.hooked))
                self._backwards += 1
                used = {param.ds_id: param.ds_numel for param in self.route.forward_weights() or params.values()}
                self._small_model = frozenset(used if self._limits.stock_keeps_all(sum(used.values())) else ())
            if most.begins_pass:
                self._begins_pass, self._stock_keeps = False, None
            self._joint = leg, self.route.enter(leg, bool(most.begins_pass))
        return self._minutes

    def expect_other_steps(self, ids: Collection[int]) -> None:
        """For every rank, before ``start``. New groups will take this pass off the plan, but not off stock's."""
        self._stock_keeps = self.route.reused()
        self.route.retire(lambda visit: visit.kind != Kind.GRADIENT and any(ds_id in ids for ds_id in visit.ids))

    def start(self, place: int, holdings_changed: bool) -> None:
        """Opens the leg that this rank has met the others for."""
        params, gradients = self.rounds.params, self.rounds.gradients
        self.place = self._unclosed = place
        self._trace, self._strayed, self._stray_bytes, self._collectives = [], False, 0, None
        self._hooked = gradients is not None and gradients.hooks.on
        if self._joint is None or self._minutes is None:  # Note [Silent calls]
            self.stays = self._kept_for_backward().union(params.gathered())
            return
        holdings, (least, most) = self._holdings, self._minutes
        if holdings_changed:
            holdings = Holdings.of(params, self.rounds.states)
        if self._consensus.differs(digest(holdings)) if holdings_changed else least.holdings != most.holdings:
            holdings = holdings.of_all_ranks(self._consensus)
        self.rounds.outbox.cut = holdings.cut
        if self._stock_keeps is None and not self._joint[1].itinerary.is_erratic:
            holdings = holdings._replace(pinned=holdings.pinned.union(self._kept_for_backward()))
            self._follower = Follower(self._joint[1], holdings, least, self.rounds, self.rider)
            self.on_plan, self.stays = True, self._follower.stays
        else:
            self._strayed, self.stays = True, self._kept_for_backward()
            self.stays.update(ds_id for ds_id, param in params.items() if param.ds_persist)

    def visit(self, kind: Kind, params: Sequence[Any], stream: Stream) -> None:
        """Prefetches ``params`` if this rank lacks them, and whatever the plan has next."""
        lacking = self.rounds.states.lacking
        if needed := lacking(params) if kind is Kind.AFRESH else params:
            self._go_to(kind, needed, stream)
        while missing := lacking(params):
            if self.on_plan:  # the script has had DeepSpeed release them
                self._go_to(Kind.AFRESH, missing, stream)
            else:
                self._ask(weights=[param.ds_id for param in missing])

    def offer(self, params: Sequence[Any]) -> None:
        """The gradients of these have become ready."""
        gradients = self.rounds.gradients
        assert gradients is not None
        if self._hooked == gradients.hooks.on:  # else this leg is like no other
            self._note(*[_gradient_of(param.ds_id) for param in params])
        for param in params:
            if self._follower is not None and not self._follower.has_slots(param.ds_id, gradients.count_ready(param)):
                self._strayed = True
                self._stray_bytes += gathered_bytes(param)
        if self._stray_bytes > self._limits.outlier_bytes:  # a few can wait for the end
            self._stray()
        if self._follower is not None:
            self._follower.reduce(only_if_ready=True)
        elif due := gradients.worth_sending():
            self._ask(gradients=due)

    def serve_read(self, ds_id: int) -> int | None:
        """Has all ranks gather a weight that the script reads here. Returns a rank that can't, if there is one."""
        if (self.place is None or self._model_communicates) and (blocked := self.find_blocked_rank()) is not None:
            return blocked
        if self.place is None:
            self.rounds.ask(Word(Place.CALL, works=1), reads=[ds_id])
        else:
            self._stray()
            self._ask(reads=[ds_id])
        return None

    def find_blocked_rank(self) -> int | None:
        """Waits until the other ranks can join a meeting that they don't expect, or one is known to be unable to."""
        if self.place is None:
            self.close()  # a leg that has raised
        self.rounds.outbox.send(current_stream())  # Note [Owed calls]
        return self.rounds.meetings.deadlocks.block_until_all_can_join()

    def reuse(self, param: Any) -> Reuse:
        """By the plan, where this rank is in it or has left off. Off the plan, any reuse counts as stock's."""
        if self._follower is not None:
            return self._follower.reuse(param.ds_id)
        kept = self.route.reused() if self._stock_keeps is None else self._stock_keeps
        return Reuse.ON_STOCK if param.ds_id in kept and not in_backward() else Reuse.NONE

    def abandon(self) -> None:
        """The leg has raised. This rank may be alone in going on, so it closes the leg only when it opens another."""
        self.place = None
        if self.rounds.gradients is not None:
            self.rounds.gradients.abandon()

    def leave(self) -> None:
        """As ``abandon``, where the forward has raised. See Note [Leaving word]."""
        assert self.place is not None
        follower = self._follower
        has_steps_left = follower is None or not follower.is_at_the_end
        may_owe = self._ends_in_collective or (self._model_communicates and has_steps_left)
        try:
            if not may_owe and self.rounds.outbox.is_empty() and (follower is None or follower.has_sent_all()):
                self.rounds.meetings.leave_word(self._finish(self.place, was_abandoned=True))
                self.on_plan = False  # its position is now that of the ranks that have closed the leg
        finally:
            self.abandon()

    def close(self) -> None:
        if (place := self._unclosed) is None:
            return
        was_abandoned, self.place, self._unclosed = self.place is None, place, None
        if not was_abandoned and self._note_other_collectives():
            self._ends_in_collective |= place == Place.FORWARD
        try:
            least, most = self.rounds.close(self._finish(place, was_abandoned))
        except OutOfMemoryError:  # the others are still waiting for this rank to close it
            self._unclosed = place
            self.abandon()
            raise
        finally:
            if self._unclosed is None:
                self.place, self.on_plan, self.rounds.outbox.cut = None, False, ()
        if was_abandoned:
            self.rounds.states.discard_prefetched()
        if self._joint is not None and (least.has_left == most.has_left or least.holdings != most.holdings):
            leg, course = self._joint
            self.is_uneven |= least.modules != most.modules
            if not most.strayed:
                course.itinerary.note_waste(bool(least.wasted) and not self.is_uneven)
            if self._update(course.itinerary, most):
                self.route.adopt(leg, course.itinerary)
            self.has_learned |= bool(most.strayed)
            if most.strayed or least.holdings != most.holdings:
                self.rider.level()

    def _finish(self, place: int, was_abandoned: bool) -> Word:
        """Makes the plan's last calls. Returns what to say as the leg closes."""
        modules = digest(tuple([ids for kind, ids, _ in self._trace if kind == Kind.FORWARD]))
        word = Word(place, strayed=self._strayed, modules=modules)
        if (follower := self._follower) is not None:
            follower.finish()
            wasted = not (self.is_uneven or was_abandoned) and follower.has_wasted_much()
            word = word._replace(skipped=follower.has_skipped, wasted=wasted)
        if place != Place.BACKWARD:  # after which every rank releases what it has kept
            word = word._replace(holdings=digest(self.rounds.params.gathered()))
        return word

    def _go_to(self, kind: Kind, params: Sequence[Any], stream: Stream) -> None:
        ids = tuple([param.ds_id for param in params])
        visit = None if self._follower is None else self._follower.go_to(kind, ids, stream)
        if visit is None:
            self._stray()
            self.rounds.params.update(zip(ids, params, strict=True))
        self._note(visit or Visit(kind, ids, self.rider.held(params)))

    def _stray(self) -> None:
        if self._follower is not None:
            self._follower.finish()
            self._follower, self.on_plan, self._strayed, self.stays = None, False, True, self._kept_for_backward()
            self.rider.leave_plan()

    def _kept_for_backward(self) -> set[int]:
        return set(self._small_model if self.place == Place.FORWARD else ())

    def _ask(self, weights: Sequence[int] = (), gradients: Sequence[int] = (), reads: Sequence[int] = ()) -> None:
        assert self.place is not None
        self._note_other_collectives()
        self.rounds.ask(Word(self.place, works=1), weights, gradients, reads)
        self._collectives = count_collectives()

    def _note_other_collectives(self) -> bool:
        """Off the plan, as in the first pass, any collective since the last request is the model's own."""
        has_any = self._collectives is not None and self._collectives != count_collectives()
        self._model_communicates |= has_any
        return has_any

    def _note(self, *visits: Visit) -> None:
        if len(self._trace) < _LONGEST_TRACE:
            self._trace += visits

    def _update(self, itinerary: Itinerary, most: Word) -> bool:
        """Returns whether it has changed."""
        if most.strayed:
            traces, of_all_ranks = self._consensus.share(self._trace if self._strayed else None)
            visits = [[Visit(kind, tuple(ids), tuple(held)) for kind, ids, held in trace] for trace in traces]
            itinerary.learn(visits, of_all_ranks)
            return True
        if self._follower is None or not most.skipped:
            itinerary.note_full_run()
            return False
        needed = itinerary.note_run(self._follower.skipped(self._trace))
        return needed is not None and itinerary.review(self._consensus.union(needed))


@functools.lru_cache(maxsize=2**16)
def _gradient_of(ds_id: int) -> Visit:
    return Visit(Kind.GRADIENT, (ds_id,))
