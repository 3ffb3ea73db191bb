# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gathers and releases ZeRO-3 weights for the modules that ask, and prefetches by the plan.

Note [Recomputed weights]
    A weight that checkpointing has recomputed with is about to run backward, so it stays, plan or no plan. A frozen
    one must: checkpointing saves the parameter itself and checks its shape. It may have no backward of its own to
    release it, so whatever is left goes when the next segment is recomputed.

Note [What stock keeps]
    Stock leaves a weight gathered if its next use is within the reuse distance, and scripts have come to rely on that.
    An evaluation makes no collective after its first pass, so the ranks need not keep in step, and we keep the same
    weights then. In training we release them, unless the script turns out to read or edit one meanwhile.

Note [No stale copy]
    A weight that stays gathered between passes has its shard watched. Each pass begins by releasing, on all ranks,
    those whose shard any rank has written. See Note [Poll or muster].
"""

from collections.abc import Iterable, Sequence
from typing import Any

from deepspeed.utils import logger
from torch.nn import Parameter

from ..common import upstream_state
from ..common.consensus import Consensus
from ..common.streams import current_stream
from .gather import WeightGatherer, gathered_bytes, travels_as_it_is
from .gradients import GradientRelease
from .groups import GroupFinder
from .parking import Parking
from .plan import Limits, Reuse
from .released_reads import EarlyReads
from .shard_watch import ShardWatch
from .trace import GatherTrace
from .weight_states import State, WeightStates, is_gathered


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
        self.evaluating = False  # Note [What stock keeps]
        self._model = model
        self._limits = limits
        self._consensus = consensus
        self._gradients = gradients
        self._persistent = [param for param in model.parameters() if param.ds_persist]
        self._weights = WeightStates(gatherer)
        self._trace = GatherTrace(limits)
        self._shards = ShardWatch()
        self._reads = EarlyReads(self._serve_read)
        self._as_stock: set[int] = set()  # the weights that all ranks keep as stock does
        self._wanted: set[int] = set()  # and those that this rank will ask for at the next poll
        self._written: set[int] = set()  # the shards that it will report then
        self._recomputed_numel = 0
        self._recomputing = False
        self.groups = GroupFinder(model, limits.group_bytes)
        self.parking = None
        if budget_bytes is not None:
            self.parking = Parking(self._weights, budget_bytes, consensus, gradients is not None)

    @property
    def is_learning(self) -> bool:
        """Whether this pass is one to find groups in."""
        return not (self._trace.on_plan or self.evaluating)

    def begin_pass(self, evaluating: bool) -> None:
        self.evaluating = evaluating
        self.release_idle()
        replans = self._trace.begin_pass()
        gathers = replans or not all(map(is_gathered, self._trace.planned() or self._model.parameters()))
        if self._gradients is not None and not evaluating:
            self._gradients.hooks.begin_backward_with_a_poll(needed=not gathers)
        if self.parking is not None:
            self._written.update(self.parking.begin_pass(self._model))
        self.refresh(every_rank_comes=gathers)
        if replans:
            self.groups.regroup(self._consensus.poll(self.groups.unfit())[0], self._as_stock)
        if not evaluating and self.groups.adopt():  # an evaluation must stay on the plan, to keep what stock does
            self._trace.expect_other_steps()
        if self.parking is not None and gathers:
            uses = self._trace.planned_uses() if replans else None
            self.parking.choose(uses, self._limits.outlier_bytes, self._as_stock)

    def refresh(self, every_rank_comes: bool) -> None:
        """See Note [No stale copy]."""
        written = self._shards.changed()
        self._written.update(param.ds_id for param in written)
        if every_rank_comes or (written and self._consensus.muster(f"{self._trace.step}/shards")):
            self._poll()
        elif written:
            logger.warning(
                f"The shard of {self.name_of(written[0])} was written, but the other ranks haven't come to gather it "
                "again, so this pass uses the old weight. After writing to a shard, call "
                "engine.empty_partition_cache() on every rank."
            )
        self.watch_shards()

    def watches_shards_of(self, module: Any) -> bool:
        return self._shards.watches_any(module.parameters())

    def watch_shards(self) -> None:
        """The weights that will outlast this pass are as new as their shards, unless they are watched already."""
        lasting = self._persistent + (self._weights.having(State.KEPT) if self.evaluating else [])
        self._shards.watch(param for param in lasting if is_gathered(param) and not upstream_state.held_by_user(param))

    def acquire(self, params: Sequence[Any], user: int, recompute: bool = False) -> None:
        """Make ``params`` readable on the current stream until ``user`` releases them."""
        was_on_plan = self._trace.on_plan
        upcoming = self._trace.advance(params, recompute)
        for param in params:
            param.ds_active_sub_modules.add(user)
            if type(param) is not Parameter:
                self._reads.unwatch(param)
        if was_on_plan and not self._trace.on_plan:
            self._weights.discard_prefetched()
            if not self._recomputing:
                self._reconsider_kept()
        if recompute and not self._recomputing:  # Note [Recomputed weights]
            self._recomputed_numel = 0
            self._reconsider_kept()
        self._recomputing = recompute
        stream = current_stream()
        self._weights.prefetch(params, stream)
        if upcoming:
            self._weights.prefetch(upcoming, stream)
        for param in params:
            arrived = self._weights.claim(param, stream)
            if arrived and self._gradients is not None and gathered_bytes(param) > self._limits.outlier_bytes:
                self._gradients.drain()  # its gradient is about to set the peak

    def regain(self, params: Sequence[Any], user: int) -> None:
        """Gather at once what is missing of ``params``, which is no step of the trace."""
        stream = current_stream()
        for param in params:
            param.ds_active_sub_modules.add(user)
            self._reads.unwatch(param)
        self._weights.prefetch(params, stream)
        for param in params:
            self._weights.claim(param, stream)

    def gather_persistent(self) -> None:
        """Or DeepSpeed would, with a collective for each. It is left those under hpZ, whose other shard is old."""
        stream = current_stream()
        params = [
            param
            for param in self._persistent
            if param.ds_zero_param_process_group is None and travels_as_it_is(param) and not is_gathered(param)
        ]
        self._weights.prefetch(params, stream)
        for param in params:
            self._weights.claim(param, stream)
            self._weights.keep(param)

    def release(self, params: Iterable[Any], user: int | None, recompute: bool = False) -> None:
        for param in params:
            param.ds_active_sub_modules.discard(user)
            if param.ds_active_sub_modules:
                continue
            reuse = self._trace.reuse(param)
            as_stock = reuse is Reuse.ON_STOCK and (self.evaluating or param.ds_id in self._as_stock)
            if reuse is Reuse.PLANNED or as_stock or (recompute and self._keeps_recomputed(param)):
                self._weights.keep(param)
            elif self._weights.release(param) and reuse is Reuse.ON_STOCK:
                self._reads.watch(param)

    def begin_backward(self) -> None:
        """What looked like an evaluation has a backward after all."""
        self.evaluating = False
        self._reconsider_kept()

    def release_idle(self) -> None:
        """Hand back every weight that no module is using, but for those that an evaluation keeps."""
        self._reads.clear()
        self._weights.discard_prefetched()
        for param in () if self.evaluating else self._weights.having(State.KEPT):
            self._weights.release(param)
        self._recomputing = False

    def forget_copies(self) -> None:
        """DeepSpeed is about to release every weight."""
        self.evaluating = False
        self.release_idle()
        for param in self._weights.having(State.PERSISTENT):
            if not param.ds_active_sub_modules:
                self._weights.release(param)
        if self.parking is not None:
            self.parking.hand_back()
        self._shards.clear()
        self._written.clear()

    def releases_early(self, param: Any) -> bool:
        """Whether stock would keep ``param`` at this point, and we wouldn't."""
        return self._trace.reuse(param) is Reuse.ON_STOCK and param.ds_id not in self._as_stock

    def parks(self, param: Any) -> bool:
        return param.ds_id in self._weights.parks

    def keep_as_stock(self, param: Any, at_once: bool) -> bool:
        """From the next pass on, or ``at_once`` if all ranks ask. Returns whether they did."""
        self._wanted.add(param.ds_id)
        agreed = at_once and self._consensus.muster(f"{self._trace.step}/{param.ds_id}")
        if agreed:
            self._as_stock.add(param.ds_id)
            self._weights.parks.discard(param.ds_id)
        return agreed

    def name_of(self, param: Any) -> str:
        names = (name for name, other in self._model.named_parameters() if other is param)
        return next(names, f"with the ds_id {param.ds_id}")

    def _poll(self) -> None:
        hooks = self._gradients.hooks if self._gradients is not None else None
        written, wanted, hooked = self._consensus.poll(self._written, self._wanted, hooks.news() if hooks else ())
        self._written, self._wanted = set(), set()
        self._as_stock |= wanted
        if hooks is not None:
            hooks.learn(hooked)
        for param in self._model.parameters() if written else ():
            if param.ds_id in written and not param.ds_active_sub_modules and self._weights.release(param, True):
                param.ds_secondary_tensor = None  # hpZ's is as old

    def _serve_read(self, param: Any) -> None:
        if self.keep_as_stock(param, at_once=True):
            stream = current_stream()
            self._weights.prefetch([param], stream)
            self._weights.claim(param, stream)
            self._weights.keep(param)
        else:
            logger.warning(
                f"The weight {self.name_of(param)} was read while ZeRO-3 had released it, so it was empty. The other "
                "ranks didn't read it, and it can't be gathered without them. From the next pass on it stays as long "
                "as on stock DeepSpeed. To read it at any time, enter "
                "`with deepspeed.zero.GatheredParameters(weight):` on every rank."
            )

    def _reconsider_kept(self) -> None:
        """Stock wouldn't, even if the pass has left its trace."""
        for param in () if self.evaluating else self._weights.having(State.KEPT):
            if param.ds_id not in self._as_stock:
                self.release([param], user=None)
                if not is_gathered(param):
                    self._reads.watch(param)

    def _keeps_recomputed(self, param: Any) -> bool:
        self._recomputed_numel += param.ds_numel
        allowed = min(self._limits.max_reuse_numel, self._limits.max_live_numel)
        return not param.requires_grad or (not self._trace.on_plan and self._recomputed_numel < allowed)
