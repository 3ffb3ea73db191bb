# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Opens and closes the legs of each ZeRO-3 pass as the script runs, and gathers for the modules that ask.

Note [No stale copy]
    A weight that stays gathered between passes has its shard watched. Each pass begins by releasing, on all ranks,
    those whose shard any rank has written. A pass that would make no collective does that only if the other ranks can
    come to a meeting. If one has gone on to a collective of the script's, the pass uses the old copy, as stock does.
"""

import weakref
from collections.abc import Sequence
from math import inf
from typing import Any

import torch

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
from .meetings import Minutes, Word
from .parking import Parking
from .plan import Limits
from .rounds import Rounds
from .route import Place
from .shard_watch import Checksums, ShardWatch, differ_from_their_shards
from .slack import Slack
from .watched_weights import ReadWatch
from .weight_states import State, WeightStates, is_gathered, unpark


class GatherSchedule:
    """The gathers of one ZeRO-3 engine, as its module hooks and its optimizer see them."""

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
        self.copies = Copies(self.convoy, consensus, limits, ReadWatch(self._serve_read))
        self.convoy.rider = weakref.proxy(self.copies)
        if gradients is not None:
            gradients.carrier = weakref.proxy(self)
        self._shards, self._checksums = ShardWatch(), Checksums(model.parameters())
        self._versions: dict[int, int] = {}  # of the shards of the weights that the last forward has kept
        self._written: set[int] = set()  # the shards whose writes this rank has yet to report
        self._follows_backward = False
        self._called = model  # the module of the latest outermost call
        self._numbers: dict[Any, int] = {}
        self._call_is_silent = True
        self.groups = GroupFinder(model, params, limits.group_bytes)
        self.parking = None
        if budget_bytes is not None:
            self.parking = Parking(self._weights, budget_bytes, consensus, gradients is not None)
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
        needed = list((not convoy.is_uneven and convoy.route.forward_weights()) or self._model.parameters())
        if convoy.keeps_model and not all(map(is_gathered, needed)):
            convoy.close()  # after a forward that raised, this gathers the rest, as the other ranks have
        self.copies.release_idle(spares_kept=convoy.keeps_model)
        regroups = convoy.has_learned and self._follows_backward and not evaluating
        self._follows_backward = False
        if self.parking is not None:
            self._written.update(self.parking.begin_pass(convoy.rounds.params.values(), self._limits.outlier_bytes))
        has_writes = self._note_writes(self._kept_by_a_training_forward())
        if regroups or not all(map(is_gathered, needed)) or (has_writes and convoy.find_blocked_rank() is None):
            self._open_forward()
        self.watch_shards()

    def begin_call(self, module: Any) -> None:
        """Of a part of the model, from outside it."""
        if self.convoy.place == Place.BACKWARD:
            self.convoy.abandon()
        self._called, self._call_is_silent = module, True
        unpark(module.parameters() if self.parking else ())
        if self.convoy.place is None and (self._checksums or self._shards.watches_any(module.parameters())):
            if self._note_writes() and self.convoy.find_blocked_rank() is None:
                self._open_call()
            self.watch_shards()

    def end_call(self, module: Any, has_raised: bool) -> None:
        """Of the model or a part, from outside it. The model's own hooks may call a part."""
        convoy = self.convoy
        is_of_all_ranks = module is self._model or (convoy.place is not None and convoy.is_joint)
        if convoy.place is not None and (convoy.place != Place.FORWARD or module is self._model):
            (convoy.leave if has_raised else convoy.close)()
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

    def expect_gradients(self) -> None:
        if self.convoy.place is None:
            self._open_backward()

    def offer(self, params: Sequence[Any]) -> None:
        self.expect_gradients()
        self.convoy.offer(params)

    def end_gradients(self) -> None:
        self.convoy.close()

    def end_backward(self) -> None:
        """One inside a forward is a part of that leg."""
        if self.convoy.place == Place.BACKWARD:
            self.convoy.close()

    def begin_step(self, optimizer: Any) -> None:
        self.convoy.abandon()
        self.convoy.meet(Word(Place.STEP))
        if self._gradients is not None:
            self._gradients.drain()
            self._gradients.partition.restore()
        if self.parking is not None:
            self.parking.begin_step(optimizer)

    def gather_persistent(self) -> None:
        """Or DeepSpeed would, with a collective for each. It is left those under hpZ, whose other shard is old."""
        whole = (param for param in self._persistent if param.ds_zero_param_process_group is None)
        self.convoy.rounds.gather_and_keep([p for p in whole if travels_as_it_is(p) and not is_gathered(p)])

    def watch_shards(self) -> None:
        """The weights that will outlast this pass are as new as their shards, unless they are watched already."""
        kept = self._weights.having(State.KEPT)
        self._versions = {param.ds_id: torch_private.version_of(param.ds_tensor) for param in kept}
        lasting = self._persistent + (kept if self.copies.evaluating else [])
        self._shards.watch(param for param in lasting if is_gathered(param) and not upstream_state.held_by_user(param))

    def end_checkpoint(self) -> None:
        """DeepSpeed has dropped hpZ's secondary shards, and gathered the persistent weights."""
        self.convoy.rounds.outbox.forget_cut()
        self.watch_shards()

    def forget_copies(self) -> None:
        """DeepSpeed is about to release every weight."""
        self.copies.release_all()
        if self.parking is not None:
            self.parking.hand_back()
        self._shards.clear()
        self._written.clear()

    def _open_forward(self) -> None:
        convoy, rounds = self.convoy, self.convoy.rounds
        slack = 0 if self._slack is None or self.copies.evaluating else self._slack.of_forward()
        minutes = self._meet(Word(Place.FORWARD, slack=slack))
        if minutes is not None and convoy.has_learned and not minutes.least.evaluates:
            convoy.has_learned = False  # an evaluation must stay on the plan, to keep what stock does
            self.groups.regroup(self._consensus, rounds.read_by_script)
            if regrouped := self.groups.adopt():
                convoy.expect_other_steps(regrouped)
        if minutes is not None and self.parking is not None:
            self.parking.choose(convoy.route.uses(), self._limits.outlier_bytes, rounds.read_by_script)
        self._start(Place.FORWARD, holdings_changed=bool(minutes and (minutes.most.has_news or self.parking)))

    def _open_call(self) -> None:
        if self._called not in self._numbers:
            self._numbers = {module: number for number, module in enumerate(self._model.modules())}
        place = Place.CALL + self._numbers.get(self._called, 0)
        minutes = self._meet(Word(place))
        self._start(place, holdings_changed=bool(minutes and minutes.most.has_news))

    def _meet(self, word: Word) -> Minutes | None:
        """Opens a forward or a call. If all ranks do, they release their stale copies. See Note [No stale copy]."""
        minutes = self.convoy.meet(word._replace(evaluates=self.copies.evaluating, has_news=bool(self._written)))
        if minutes is not None and minutes.most.has_news:
            written, self._written = self._consensus.union(self._written), set()
            for param in self._model.parameters():
                if param.ds_id in written and not param.ds_active_sub_modules and self._weights.release(param, True):
                    param.ds_secondary_tensor = None  # hpZ's is as old
        return minutes

    def _open_backward(self, at_plain_layer: bool = False) -> None:
        hooks = self._gradients.hooks if self._gradients is not None else None
        accumulates, hooked = torch_private.backward_accumulates(), hooks is not None and hooks.has_hooks()
        slack = self._slack.nbytes() if self._slack is not None and at_plain_layer else 0
        word = Word(Place.BACKWARD, accumulates=accumulates, hooked=hooked, slack=slack)
        minutes = self.convoy.meet(word)
        assert minutes is not None
        if hooks is not None:
            hooks.begin_backward(bool(minutes.most.hooked))
        self._follows_backward = True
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
        else:
            self._open_call()
        return True

    def _start(self, place: int, holdings_changed: bool = False) -> None:
        self.copies.unwanted.clear()
        self._call_is_silent &= place == Place.BACKWARD
        self.convoy.start(place, holdings_changed)

    def _kept_by_a_training_forward(self) -> list[Any]:
        """A backward usually drops these, so they get no snapshot. An edited copy can't stand in for one."""
        kept = (param for param in self._weights.having(State.KEPT) if not self._shards.watches_any([param]))
        return [p for p in kept if p.ds_id not in self.copies.edits.edited and not upstream_state.held_by_user(p)]

    def _note_writes(self, unwatched: Sequence[Any] = ()) -> bool:
        """Returns whether this rank has written a shard since it last looked."""
        copies = [(param, param.data) for param in unwatched]
        written = differ_from_their_shards(copies, self._limits.outlier_bytes // 4) + self._shards.changed()
        # A write may spare this rank's numbers and change another's, and all ranks should notice it.
        written += [p for p in unwatched if torch_private.version_of(p.ds_tensor) > self._versions.get(p.ds_id, inf)]
        written += [p for p in self._checksums.changed(self._called.parameters()) if p.ds_secondary_tensor is not None]
        self._written.update(param.ds_id for param in written)
        return bool(written)

    def _serve_read(self, param: Any) -> None:
        """See Note [Reads and edits]. DeepSpeed may have gathered the weight meanwhile."""
        if not is_gathered(param) and (blocked := self.convoy.serve_read(param.ds_id)) is not None:
            names = (name for name, other in self._model.named_parameters() if other is param)
            raise RuntimeError(
                f"The script reads the weight {next(names, param.ds_id)}, which ZeRO-3 has released until backward. "
                f"Gathering it takes every rank, and rank {blocked} has ended, or gone on to another collective. "
                "Read it on every rank, or inside `with deepspeed.zero.GatheredParameters(weight):` on every rank."
            )
