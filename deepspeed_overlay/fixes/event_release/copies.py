# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides which of its gathered ZeRO-3 weights this rank keeps, beyond those that the convoy counts on.

Note [Recomputed weights]
    A weight that checkpointing has recomputed with is about to run backward, so it stays, plan or no plan. A frozen
    one must: checkpointing saves the parameter itself and checks its shape. It may have no backward of its own to
    release it, so whatever is left goes when the next segment is recomputed.

Note [What stock keeps]
    Stock leaves a weight gathered if its next use is within the reuse distance, and scripts have come to rely on that.
    An evaluation makes no collective after its first pass, so the ranks need not keep in step, and we keep the same
    weights then. In training we release them, unless the script reads or edits one meanwhile, or the model is
    small. See Note [Reads and edits] and Note [Small models].
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..common.consensus import Consensus
from ..common.streams import Stream, labelled
from .convoy import Convoy
from .gather import gathered_bytes
from .meetings import digest
from .plan import Limits, Reuse
from .watched_weights import EditWatch, ReadWatch
from .weight_states import State, unpark


class Copies:
    """This rank's policy for keeping or releasing a gathered weight once a module is done with it."""

    def __init__(self, convoy: Convoy, consensus: Consensus, limits: Limits, reads: ReadWatch) -> None:
        self.evaluating = False  # Note [What stock keeps]
        self.edits = EditWatch()
        self.unwanted: set[int] = set()  # the weights in use when the last leg closed, which other ranks lack
        self.passed_by: set[int] = set()  # those that this rank may have only because others have run their modules
        self._convoy = convoy
        self._weights = convoy.rounds.states
        self._gradients = convoy.rounds.gradients
        self._consensus = consensus
        self._limits = limits
        self._reads = reads
        self._recomputing = False
        self._recomputed: set[int] = set()  # the frozen weights of this segment
        self._recomputed_numel = 0

    def begin_visit(self, params: Sequence[Any], recompute: bool) -> None:
        if recompute and not self._recomputing:  # Note [Recomputed weights]
            self._recomputed, self._recomputed_numel = set(), 0
            self._reconsider_kept(sparing={param.ds_id for param in params})
        self._recomputing = recompute
        if self.passed_by:
            self.passed_by.difference_update(param.ds_id for param in params)

    def claim(self, params: Sequence[Any], user: int | None, stream: Stream) -> None:
        """Makes them readable on ``stream``, until ``user`` releases them. This rank has them all."""
        for param in params:
            arrived = self._weights.claim(param, stream)
            if user is not None:
                param.ds_active_sub_modules.add(user)
                self.edits.begin(param)
            if arrived and gathered_bytes(param) > self._limits.outlier_bytes:
                self._make_room_for_its_gradient()

    @labelled("release_weight")
    def release(self, params: Iterable[Any], user: int | None, recompute: bool = False) -> None:
        """With no ``user`` this rank hasn't run their module, so stock wouldn't have them either."""
        convoy = self._convoy
        is_open = convoy.place is not None
        for param in params:
            param.ds_active_sub_modules.discard(user)
            if param.ds_active_sub_modules:
                continue
            self.edits.end(param)
            if self._recomputed and not recompute:
                self._recomputed.discard(param.ds_id)
            stays = param.ds_id in convoy.stays if is_open else param.ds_id not in self.unwanted
            if (recompute and self._keeps_recomputed(param, stays)) or stays:
                self._weights.keep(param)
                continue
            reuse = convoy.reuse(param)
            on_stock = reuse is Reuse.ON_STOCK or (reuse is Reuse.IN_STOCKS_PREFETCH and not self.evaluating)
            if on_stock and self._script_needs(param):
                self._weights.keep(param)
            elif self._release(param) and on_stock and user is not None:
                self._reads.watch(param)

    def begin_backward(self) -> None:
        """What looked like an evaluation has a backward after all."""
        self.evaluating = False
        self._reconsider_kept()

    def release_idle(self, spares_kept: bool = False) -> None:
        """Hand back every weight that no module is using, but for those that an evaluation keeps."""
        self._reads.clear()
        self._weights.discard_prefetched()
        if not (self.evaluating or spares_kept):
            for param in self._weights.having(State.KEPT):
                self._release(param)
            self.edits.edited.clear()
        self._recomputing, self._recomputed = False, set()

    def release_all(self) -> None:
        self.evaluating = False
        self.release_idle()
        for param in self._weights.having(State.PERSISTENT):
            if not param.ds_active_sub_modules:
                self._weights.release(param)
        self.unwanted.clear()

    def pass_by(self, params: list[Any], stream: Stream) -> None:
        """Does with them as the ranks do that run this step."""
        others = {param.ds_id for param in self._weights.lacking(params)} | self._recomputed
        params = [param for param in params if param.ds_id not in others]
        self.claim(params, None, stream)
        self.release(params, None)
        self.passed_by.update(param.ds_id for param in params)

    def held(self, params: Sequence[Any]) -> tuple[int, ...]:
        return tuple(p.ds_id for p in params if p.ds_active_sub_modules or p.ds_id in self._recomputed)

    def leave_plan(self) -> None:
        self._weights.discard_prefetched()
        self._reconsider_kept(sparing=self._recomputed)

    def level(self) -> None:
        """DeepSpeed gathers for a script only what this rank lacks, so all ranks must be left with the same."""
        rounds, consensus = self._convoy.rounds, self._consensus
        gathered = rounds.params.gathered()
        if not consensus.differs(digest(gathered)):
            return
        returned = consensus.union([ds_id for ds_id in gathered if rounds.params[ds_id].is_external_param])
        kept = [ds_id for ds_id in gathered if self._script_needs(param := rounds.params[ds_id]) or param.ds_persist]
        lasting, everywhere = returned | consensus.union(kept), consensus.intersection(gathered)
        for ds_id in returned:
            rounds.params[ds_id].is_external_param = True
        rounds.gather_and_keep([rounds.params[ds_id] for ds_id in sorted(lasting - everywhere)])
        self.unwanted = set(gathered - everywhere - lasting)
        self.release([rounds.params[ds_id] for ds_id in self.unwanted], None)

    def _reconsider_kept(self, sparing: Collection[int] = ()) -> None:
        """Stock wouldn't, even if the pass has left its trace."""
        convoy = self._convoy
        for param in () if self.evaluating or convoy.keeps_model else self._weights.having(State.KEPT):
            stays = convoy.reuse(param) is Reuse.PLANNED if convoy.place is None else param.ds_id in convoy.stays
            is_needed = stays or param.ds_id in sparing or param.ds_active_sub_modules or self._script_needs(param)
            if not is_needed and self._release(param):
                self._reads.watch(param)

    def _script_needs(self, param: Any) -> bool:
        """Whether ``param`` must stay for as long as stock keeps it."""
        return param.ds_id in self._convoy.rounds.read_by_script or param.ds_id in self.edits.edited

    def _release(self, param: Any) -> bool:
        """Returns whether it went. Stock drops an edit with the copy, so a memory budget must not keep that."""
        has_gone = self._weights.release(param)
        if param.ds_id in self.edits.edited:
            unpark([param])
        return has_gone

    def _keeps_recomputed(self, param: Any, stays: bool) -> bool:
        if not param.requires_grad:
            self._recomputed.add(param.ds_id)
            return True
        self._recomputed_numel += 0 if stays else param.ds_numel
        allowed = min(self._limits.max_reuse_numel, self._limits.max_live_numel)
        return not self._convoy.on_plan and self._recomputed_numel < allowed

    def _make_room_for_its_gradient(self) -> None:
        """That is about to set the peak."""
        if self._gradients is not None:
            self._gradients.drain()
