# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Opens and closes the legs of each ZeRO-3 pass as the script runs, and gathers for the modules that ask.

Note [No stale copy]
    A weight that stays gathered between passes has its shard watched. Each pass begins by releasing, on all ranks,
    those whose shard any rank has written. See Note [Poll or muster].
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from deepspeed.utils import logger

from ..common import torch_private, upstream_state
from ..common.consensus import Consensus
from ..common.streams import current_stream
from .convoy import Convoy
from .copies import Copies
from .gather import WeightGatherer, travels_as_it_is
from .gradients import GradientRelease
from .groups import GroupFinder
from .holdings import Weights
from .itinerary import Kind
from .meetings import Word
from .parking import Parking
from .plan import Limits
from .released_reads import EarlyReads
from .rounds import Rounds
from .route import Place
from .shard_watch import ShardWatch
from .slack import Slack
from .tail import Tail, can_have_tail
from .weight_states import State, WeightStates, is_gathered, unpark


class GatherSchedule:
    def __init__(
        self,
        model: Any,
        limits: Limits,
        gatherer: WeightGatherer,
        consensus: Consensus,
        gradients: GradientRelease | None,
        budget_bytes: int | None = None,
    ) -> None:
        """An engine that doesn't train has no ``gradients``."""
        self._model = model
        self._limits = limits
        self._consensus = consensus
        self._gradients = gradients
        self._persistent = [param for param in model.parameters() if param.ds_persist]
        self._weights, params = WeightStates(gatherer), Weights(model)
        rounds = Rounds(model, params, self._weights, gradients, consensus, limits.outlier_bytes)
        self.convoy = Convoy(rounds, consensus, limits)
        self.copies = Copies(self.convoy, consensus, limits, EarlyReads(self._serve_read))
        self.convoy.rider = weakref.proxy(self.copies)
        if gradients is not None:
            gradients.carrier = weakref.proxy(self)
        self._shards = ShardWatch()
        self._wanted: set[int] = set()  # the weights that this rank will ask at the next poll to keep as stock does
        self._written: set[int] = set()  # and the shards that it will report then
        self._called = model  # the module of the latest outermost call
        self._numbers: dict[Any, int] = {}
        self._call_is_silent = True
        self.groups = GroupFinder(model, params, limits.group_bytes)
        self.parking = None
        if budget_bytes is not None:
            self.parking = Parking(self._weights, budget_bytes, consensus, gradients is not None)
            if gradients is not None and can_have_tail(gradients):
                rounds.tail = Tail(gradients, rounds.outbox, consensus)
        self._tail = rounds.tail
        self._slack = None if gatherer.stream is None or gradients is None else Slack(gradients.partition)

    @property
    def is_learning(self) -> bool:
        """Whether this pass is one to find groups in."""
        return self.convoy.place is not None and not (self.convoy.on_plan or self.copies.evaluating)

    def begin_pass(self, evaluating: bool) -> None:
        convoy = self.convoy
        convoy.abandon()
        convoy.begin_pass()
        self.copies.evaluating, self._called, self._call_is_silent = evaluating, self._model, True
        self.copies.release_idle()
        needed = (not convoy.is_uneven and convoy.route.forward_weights()) or self._model.parameters()
        gathers = (convoy.has_learned and not evaluating) or not all(map(is_gathered, needed))
        if self.parking is not None:
            self._written.update(self.parking.begin_pass(convoy.rounds.params.values(), self._limits.outlier_bytes))
        if self._note_writes(every_rank_comes=gathers):
            self._open_forward()
        self.watch_shards()

    def begin_call(self, module: Any) -> None:
        """Of a part of the model, from outside it."""
        if self.convoy.place == Place.BACKWARD:
            self.convoy.abandon()
        self._called, self._call_is_silent = module, True
        unpark(module.parameters() if self.parking else ())
        if self._shards.watches_any(module.parameters()):
            if self._note_writes(every_rank_comes=False):
                self.convoy.close()
                self._poll()
            self.watch_shards()

    def end_call(self, module: Any, has_raised: bool) -> None:
        """Of the model or a part, from outside it. The model's own hooks may call a part."""
        convoy = self.convoy
        is_of_all_ranks = module is self._model or (convoy.place is not None and convoy.is_joint)
        if convoy.place is not None and (convoy.place != Place.FORWARD or module is self._model):
            (convoy.leave if has_raised else convoy.close)()
        if self._tail is not None:
            self._tail.release()
        if is_of_all_ranks and convoy.place is None and not torch.is_grad_enabled():
            self.copies.release_idle()  # no backward follows
        self.watch_shards()

    def acquire(self, params: Sequence[Any], user: int, kind: Kind, at_plain_layer: bool) -> None:
        """Make ``params`` readable on the current stream until ``user`` releases them."""
        stream = current_stream()
        if self._slack is not None:
            self._slack.note_step(at_plain_layer)
        self.copies.begin_visit(params, kind is Kind.RECOMPUTE)
        if self.convoy.place is not None or self._open_if_needed(params, at_plain_layer):
            self.convoy.visit(kind, params, stream)
        self.copies.claim(params, user, stream)

    def regain(self, params: Sequence[Any], user: int | None) -> None:
        """As ``acquire``, between the calls of modules."""
        stream = current_stream()
        if self.convoy.place is not None or (self._weights.lacking(params) and self._open_if_needed(params)):
            self.convoy.visit(Kind.AFRESH, params, stream)
        self.copies.claim(params, user, stream)

    def expect_gradients(self) -> object:
        if self.convoy.place is None:
            self._open_backward()
        return self.convoy.position

    def offer(self, params: Sequence[Any]) -> None:
        self.expect_gradients()
        self.convoy.offer(params)

    def end_gradients(self) -> None:
        self.convoy.close()

    def end_epilogue(self) -> None:
        if self._tail is not None:
            self._tail.end_backward()

    def end_backward(self) -> None:
        """One inside a forward is a part of that leg."""
        if self.convoy.place == Place.BACKWARD:
            self.convoy.close()

    def begin_step(self, optimizer: Any) -> None:
        self.convoy.abandon()
        self.convoy.meet(Word(Place.STEP))
        if self._tail is not None:
            self._tail.begin_step()
        if self._gradients is not None:
            self._gradients.drain()
        if self.parking is not None:
            self.parking.begin_step(optimizer)

    def gather_persistent(self) -> None:
        """Or DeepSpeed would, with a collective for each. It is left those under hpZ, whose other shard is old."""
        whole = (param for param in self._persistent if param.ds_zero_param_process_group is None)
        self.copies.gather_together([param for param in whole if travels_as_it_is(param) and not is_gathered(param)])

    def watch_shards(self) -> None:
        """The weights that will outlast this pass are as new as their shards, unless they are watched already."""
        lasting = self._persistent + (self._weights.having(State.KEPT) if self.copies.evaluating else [])
        self._shards.watch(param for param in lasting if is_gathered(param) and not upstream_state.held_by_user(param))

    def end_checkpoint(self) -> None:
        """DeepSpeed has dropped hpZ's secondary shards, and gathered the persistent weights."""
        self.convoy.rounds.outbox.forget_cut()
        self.watch_shards()

    def forget_copies(self) -> None:
        """DeepSpeed is about to release every weight."""
        if self._tail is not None:
            self._tail.show()
        self.copies.release_all()
        if self.parking is not None:
            self.parking.hand_back()
        self._shards.clear()
        self._written.clear()

    def keep_as_stock(self, param: Any, at_once: bool) -> bool:
        """From the next pass on, or ``at_once`` if all ranks ask. Returns whether they did."""
        self._wanted.add(param.ds_id)
        agreed = at_once and self._consensus.muster(f"{self.convoy.position}/{param.ds_id}")
        if agreed:
            if self.convoy.place is None and not self.convoy.on_plan:  # Note [Leaving word]
                self.convoy.close()  # as the others have, so that all gather from the same shards
            self.copies.as_stock.add(param.ds_id)
            self._weights.parks.discard(param.ds_id)
        return agreed

    def name_of(self, param: Any) -> str:
        names = (name for name, other in self._model.named_parameters() if other is param)
        return next(names, f"with the ds_id {param.ds_id}")

    def _open_forward(self) -> None:
        convoy, has_news = self.convoy, bool(self._written or self._wanted)
        slack = 0 if self._slack is None or self.copies.evaluating else self._slack.of_forward()
        minutes = convoy.meet(Word(Place.FORWARD, evaluates=self.copies.evaluating, has_news=has_news, slack=slack))
        assert minutes is not None
        if minutes.most.has_news:
            self._poll()
        if convoy.has_learned and not minutes.least.evaluates:  # which must stay on the plan, to keep what stock does
            convoy.has_learned = False
            self.groups.regroup(self._consensus, self.copies.as_stock)
            if regrouped := self.groups.adopt():
                convoy.expect_other_steps(regrouped)
        if self.parking is not None:
            self.parking.choose(convoy.route.uses(), self._limits.outlier_bytes, self.copies.as_stock)
            if self._tail is not None:
                self._tail.room = self.parking.budget.unspent_bytes
        self._start(Place.FORWARD, holdings_changed=bool(minutes.most.has_news or self.parking))

    def _open_backward(self, at_plain_layer: bool = False) -> None:
        hooks = self._gradients.hooks if self._gradients is not None else None
        accumulates, hooked = torch_private.backward_accumulates(), hooks is not None and bool(hooks.news())
        holds = accumulates and self._tail is not None and self._tail.suits_this_backward()
        slack = self._slack.nbytes() if self._slack is not None and at_plain_layer else 0
        word = Word(Place.BACKWARD, accumulates=accumulates, hooked=hooked, may_hold_back=holds, slack=slack)
        minutes = self.convoy.meet(word)
        assert minutes is not None
        if hooks is not None:
            hooks.learn([0] * minutes.most.hooked)
        self._start(Place.BACKWARD)
        if torch_private.in_backward() and (hooks is None or not accumulates):  # the engine has no epilogue for it
            torch_private.after_this_backward(self.end_backward)

    def _open_if_needed(self, params: Sequence[Any], at_plain_layer: bool = False) -> bool:
        """Returns whether it did. See Note [Silent calls]."""
        in_backward = torch_private.in_backward()
        if (self._call_is_silent or not in_backward) and all(map(is_gathered, params)):
            return False
        if in_backward:
            self._open_backward(at_plain_layer)
            return True
        if self._called not in self._numbers:
            self._numbers = {module: number for number, module in enumerate(self._model.modules())}
        place = Place.CALL + self._numbers.get(self._called, 0)
        self.convoy.meet(Word(place, evaluates=self.copies.evaluating))
        self._start(place)
        return True

    def _start(self, place: int, holdings_changed: bool = False) -> None:
        self.copies.unwanted.clear()
        self._call_is_silent &= place == Place.BACKWARD
        self.convoy.start(place, holdings_changed)

    def _note_writes(self, every_rank_comes: bool) -> bool:
        """Returns whether all ranks are here to poll. See Note [No stale copy]."""
        written = self._shards.changed()
        self._written.update(param.ds_id for param in written)
        if every_rank_comes or (written and self._consensus.muster(f"{self.convoy.position}/shards")):
            return True
        if written:
            logger.warning(
                f"The shard of {self.name_of(written[0])} was written, but the other ranks haven't come to gather it "
                "again, so this pass uses the old weight. After writing to a shard, call "
                "engine.empty_partition_cache() on every rank."
            )
        return False

    def _poll(self) -> None:
        written, wanted = self._consensus.poll(self._written, self._wanted)
        self._written, self._wanted = set(), set()
        self.copies.as_stock |= wanted
        for param in self._model.parameters() if written else ():
            if param.ds_id in written and not param.ds_active_sub_modules and self._weights.release(param, True):
                param.ds_secondary_tensor = None  # hpZ's is as old

    def _serve_read(self, param: Any) -> None:
        alone = self.convoy.is_uneven and self.convoy.place is not None  # the others may never come to this module
        if self.keep_as_stock(param, at_once=not alone):
            self.copies.gather_together([param])
        elif alone:
            self.regain([param], None)
            self.copies.keep([param])
        else:
            logger.warning(
                f"The weight {self.name_of(param)} was read while ZeRO-3 had released it, so it was empty. The other "
                "ranks didn't read it, and it can't be gathered without them. From the next pass on it stays as long "
                "as on stock DeepSpeed. To read it at any time, enter "
                "`with deepspeed.zero.GatheredParameters(weight):` on every rank."
            )
