# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides which gathered ZeRO-3 weights this rank keeps, beyond those that the plan counts on.

These decisions are this rank's own. They change its memory, and never what is sent.

Note [Recomputed weights]
    A weight that checkpointing has recomputed with is about to run backward, so it stays, with or without a plan. A
    frozen one must stay: checkpointing saves the parameter itself and checks its shape. It may have no backward of its
    own to release it, so whatever is left goes when the next segment is recomputed.

Note [What stock keeps]
    Stock leaves a weight gathered if its next use is within the reuse distance, and scripts have come to rely on that.
    An evaluation makes no collective after its first pass, so its ranks need not keep in step, and we keep the same
    weights then. In training we release them, unless the script reads or edits one meanwhile, or the model is
    small. See Note [Reads and edits] and Note [Small models].
"""

from collections.abc import Collection, Iterable, Sequence

from ..common.inflight_queue import InFlightQueue
from ..common.rank_sync import RankSync, digest
from ..common.sharded_params import gathered_bytes
from ..common.streams import Stream, labelled
from ..common.upstream_types import Zero3Param
from ..guards.reads_and_edits import EditWatch, ReadWatch
from .on_demand import OnDemand
from .param import ParamStates, State, evict
from .plan.prefetch import Limits, Reuse
from .position import Position
from .registry import ParamRegistry


class ReleasePolicy:
    """This rank's policy for keeping or releasing a gathered weight once a module is done with it."""

    def __init__(
        self,
        params: ParamRegistry,
        states: ParamStates,
        position: Position,
        on_demand: OnDemand,
        gradients_in_flight: InFlightQueue | None,
        limits: Limits,
    ) -> None:
        self.is_evaluating = False  # Note [What stock keeps]
        self.reads, self.edits = ReadWatch(), EditWatch()
        self.of_skipped_modules: set[int] = set()  # weights that this rank may have only because others ran them
        self._params = params
        self._states = states
        self._position = position
        self._on_demand = on_demand
        self._gradients_in_flight = gradients_in_flight
        self._limits = limits
        self._outlier_ids = {ds_id for ds_id, param in params.items() if gathered_bytes(param) > limits.outlier_bytes}
        self._lacked_elsewhere: set[int] = (
            set()
        )  # weights that were in use as the last phase closed, on this rank only
        # See Note [Recomputed weights].
        self._is_recomputing = False
        self._recomputed_frozen: set[int] = set()  # in this segment
        self._recomputed_numel = 0

    def begin_phase(self) -> None:
        self._lacked_elsewhere.clear()

    def begin_fetch(self, params: Sequence[Zero3Param], recompute: bool) -> None:
        if recompute and not self._is_recomputing:  # a new segment begins
            self._recomputed_frozen, self._recomputed_numel = set(), 0
            self._release_unneeded(sparing={param.ds_id for param in params})
        self._is_recomputing = recompute
        if self.of_skipped_modules:
            self.of_skipped_modules.difference_update(param.ds_id for param in params)

    def claim(self, params: Sequence[Zero3Param], call_id: int | None, stream: Stream) -> None:
        """Makes weights that this rank has readable on ``stream``, until the call releases them."""
        arrived, in_flight = self._states.claim(params, stream), self._gradients_in_flight
        if call_id is not None:
            for param in params:
                param.ds_active_sub_modules.add(call_id)
            self.edits.begin(params)
        if in_flight is not None and not self._outlier_ids.isdisjoint(arrived):
            in_flight.drain()  # this weight and its gradient are about to set the peak

    @labelled("release_weight")
    def release(self, params: Iterable[Zero3Param], call_id: int | None, recompute: bool = False) -> None:
        """Ends a call's use of these weights. With no ``call_id`` this rank hasn't run their module."""
        position, unused = self._position, []
        for param in params:
            param.ds_active_sub_modules.discard(call_id)
            if not param.ds_active_sub_modules:
                unused.append(param)
        self.edits.end(unused)
        if self._recomputed_frozen and not recompute:
            self._recomputed_frozen.difference_update(param.ds_id for param in unused)
        for param in unused:
            ds_id = param.ds_id
            stays = ds_id not in self._lacked_elsewhere if position.phase is None else ds_id in position.required
            if (recompute and self._keeps_recomputed(param, stays)) or stays:
                self._states.keep(param)
                continue
            reuse = position.reuse(ds_id)
            stock_keeps_it = reuse is Reuse.WITHIN_REUSE_DISTANCE or (
                reuse is Reuse.WITHIN_STOCKS_PREFETCH and not self.is_evaluating
            )
            if stock_keeps_it and self._script_needs(param):
                self._states.keep(param)
            elif self._release(param) and stock_keeps_it and call_id is not None:
                self.reads.watch(param)

    def skip(self, ids: Sequence[int], stream: Stream) -> None:
        """Releases the weights of a module that this rank skipped, at the point where the other ranks release them."""
        params = [self._params[ds_id] for ds_id in ids]
        left_alone = {param.ds_id for param in self._states.lacking(params)} | self._recomputed_frozen
        params = [param for param in params if param.ds_id not in left_alone]
        self.claim(params, None, stream)
        self.release(params, None)
        self.of_skipped_modules.update(param.ds_id for param in params)

    def ids_in_use(self, params: Sequence[Zero3Param]) -> tuple[int, ...]:
        return tuple(p.ds_id for p in params if p.ds_active_sub_modules or p.ds_id in self._recomputed_frozen)

    def end_evaluation(self) -> None:
        """What looked like an evaluation has a backward after all."""
        self.is_evaluating = False
        self._release_unneeded()

    def leave_plan(self) -> None:
        self._states.discard_prefetched()
        self._release_unneeded(sparing=self._recomputed_frozen)

    def release_idle(self, spares_kept: bool = False) -> None:
        """Releases every weight that no module is using, apart from the persistent ones and those of an evaluation."""
        self.reads.clear()
        self._states.discard_prefetched()
        if not (self.is_evaluating or spares_kept):
            for param in self._states.having(State.KEPT):
                self._release(param)
            self.edits.edited.clear()
        self._is_recomputing, self._recomputed_frozen = False, set()

    def release_all(self) -> None:
        self.is_evaluating = False
        self.release_idle()
        for param in self._states.having(State.PERSISTENT):
            if not param.ds_active_sub_modules:
                self._states.release(param)
        self._lacked_elsewhere.clear()

    def keep_the_same_as_other_ranks(self, ranks: RankSync) -> None:
        """Every rank calls this after a phase that may have left them with different weights gathered.

        DeepSpeed gathers for a script only what this rank lacks, so the ranks would otherwise make different calls.
        """
        params, gathered = self._params, self._params.gathered_ids()
        if not ranks.differs(digest(gathered)):
            return
        returned = ranks.union([ds_id for ds_id in gathered if params[ds_id].is_external_param])
        needed = [ds_id for ds_id in gathered if self._script_needs(params[ds_id]) or params[ds_id].ds_persist]
        lasting, on_all_ranks = returned | ranks.union(needed), ranks.intersection(gathered)
        for ds_id in returned:
            params[ds_id].is_external_param = True
        self._on_demand.gather_and_keep(sorted(lasting - on_all_ranks))
        self._lacked_elsewhere = set(gathered - on_all_ranks - lasting)
        self.release([params[ds_id] for ds_id in self._lacked_elsewhere], None)

    def _release_unneeded(self, sparing: Collection[int] = ()) -> None:
        """Releases the kept weights that the plan has no use for. Stock would keep them, so reads are watched."""
        position = self._position
        for param in () if self.is_evaluating or position.small_model else self._states.having(State.KEPT):
            ds_id = param.ds_id
            stays = position.reuse(ds_id) is Reuse.PLANNED if position.phase is None else ds_id in position.required
            is_needed = stays or ds_id in sparing or param.ds_active_sub_modules or self._script_needs(param)
            if not is_needed and self._release(param):
                self.reads.watch(param)

    def _script_needs(self, param: Zero3Param) -> bool:
        """Whether the weight must stay for as long as stock keeps it."""
        return param.ds_id in self._on_demand.read_by_script or param.ds_id in self.edits.edited

    def _release(self, param: Zero3Param) -> bool:
        """Returns whether it did. Stock drops an edit together with the copy, so the cache must not keep that copy."""
        is_released = self._states.release(param)
        if param.ds_id in self.edits.edited:
            evict([param])
        return is_released

    def _keeps_recomputed(self, param: Zero3Param, stays: bool) -> bool:
        if not param.requires_grad:
            self._recomputed_frozen.add(param.ds_id)
            return True
        self._recomputed_numel += 0 if stays else param.ds_numel
        allowed = min(self._limits.max_reuse_numel, self._limits.max_live_numel)
        return not self._position.is_on_plan and self._recomputed_numel < allowed
