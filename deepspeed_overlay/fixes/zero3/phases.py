# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Opens and closes the phases of each ZeRO-3 pass as the script runs, and gathers for the modules that ask.

Note [Calls without a phase]
    A call that finds its weights gathered opens no phase, and leaves them gathered. Stock makes no collective there
    either, so scripts make such calls on one rank alone. If several ranks then call different parts of the model, each
    is served on demand.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..common import torch_private
from ..common.rank_sync import RankSync
from ..common.sharded_params import gather_dtype, is_gathered
from ..common.streams import current_stream
from ..common.upstream_types import Zero3Param
from .coordinator import Coordinator
from .metadata import Status, StatusRange
from .on_demand import OnDemand
from .param import ParamStates, evict
from .param_group import GroupFinder
from .plan.exec_order import Kind
from .plan.planner import Phase, Planner
from .position import Position
from .reduce_scatter import ReduceScatterer
from .registry import ParamRegistry
from .release_policy import ReleasePolicy
from .stale_copies import StaleCopies

if TYPE_CHECKING:  # the phases work without it, and the patch series adds it later
    from .param_cache import ParamCache


class Phases:
    """The passes of one ZeRO-3 engine, as its module hooks, its reducer and its optimizer drive them."""

    def __init__(
        self,
        model: Any,
        params: ParamRegistry,
        states: ParamStates,
        scatterer: ReduceScatterer | None,
        planner: Planner,
        position: Position,
        on_demand: OnDemand,
        policy: ReleasePolicy,
        coordinator: Coordinator,
        groups: GroupFinder,
        ranks: RankSync,
        cache: "ParamCache | None" = None,
    ) -> None:
        """An engine that doesn't train has no ``scatterer``, and one without a memory budget has no ``cache``."""
        self._model, self._params, self._states, self._scatterer = model, params, states, scatterer
        self._planner, self._position, self._on_demand, self._policy = planner, position, on_demand, policy
        self._coordinator, self._groups, self._ranks, self.cache = coordinator, groups, ranks, cache
        self._stale = StaleCopies(model, states, policy, planner.limits.outlier_bytes // 4)
        self._trains_in_eval_mode = False
        self._follows_backward = False
        self._outermost = model  # the module of the latest call from outside the model
        self._outermost_has_no_phase = True  # Note [Calls without a phase]
        self._module_indices: dict[Any, int] = {}
        policy.reads.report_to(self._serve_read)

    @property
    def is_finding_groups(self) -> bool:
        """Whether the modules' calls should be noted for the group finder."""
        return self._position.phase is not None and not (self._position.is_on_plan or self._policy.is_evaluating)

    def begin_engine_forward(self, is_whole_step: bool) -> None:
        if self._scatterer is not None:
            self._scatterer.gradients.hooks.begin_forward()
            # With accumulation, a later micro-batch has the partition at the peak anyway.
            if is_whole_step and torch.is_grad_enabled() and not self._position.small_model:
                self._scatterer.partition.drop()

    def begin_pass(self) -> None:
        """The whole model is called."""
        coordinator, policy, is_small = self._coordinator, self._policy, bool(self._position.small_model)
        coordinator.abandon()
        coordinator.begin_pass()
        self._trains_in_eval_mode &= not self._model.training
        policy.is_evaluating = not (torch.is_grad_enabled() and (self._model.training or self._trains_in_eval_mode))
        self._outermost, self._outermost_has_no_phase = self._model, True
        expected = [] if coordinator.ranks_differ else self._planner.forward_ids()
        needed = [self._params[ds_id] for ds_id in expected] or list(self._model.parameters())
        if is_small and not all(map(is_gathered, needed)):
            coordinator.close()  # after a forward that raised, this gathers the rest, as the other ranks have
        policy.release_idle(spares_kept=is_small)
        regroups = coordinator.has_learned and self._follows_backward and not policy.is_evaluating
        self._follows_backward = False
        if self.cache is not None:
            self._stale.unreported.update(self.cache.begin_pass())
        has_writes = self._stale.look_before_pass()
        if regroups or not all(map(is_gathered, needed)) or (has_writes and coordinator.find_blocked_rank() is None):
            self._open_forward()
        self._stale.watch()

    def begin_call(self, module: Any) -> None:
        """A part of the model is called from outside it."""
        if self._position.phase == Phase.BACKWARD:
            self._coordinator.abandon()
        self._outermost, self._outermost_has_no_phase = module, True
        if self.cache is not None:  # only a whole pass checks the cached copies against their shards
            evict(module.parameters())
        if self._position.phase is None and self._stale.watches_part_of(module):
            if self._stale.look_before_call(module) and self._coordinator.find_blocked_rank() is None:
                self._open_call()
            self._stale.watch()

    def end_call(self, module: Any, has_raised: bool) -> None:
        """Ends a call of the model or of a part. The model's own hooks may call a part inside its forward."""
        coordinator, phase = self._coordinator, self._position.phase
        is_of_all_ranks = module is self._model or (phase is not None and coordinator.has_all_ranks)
        if phase is not None and (phase != Phase.FORWARD or module is self._model):
            (coordinator.abandon_forward if has_raised else coordinator.close)()
        if is_of_all_ranks and self._position.phase is None and not torch.is_grad_enabled():
            self._policy.release_idle()  # no backward follows
        self._stale.watch()
        self._measure_peak()

    def fetch(self, params: Sequence[Zero3Param], call_id: int, kind: Kind) -> None:
        """Makes ``params`` readable on the current stream, until the call has the policy release them."""
        stream = current_stream()
        self._policy.begin_fetch(params, kind is Kind.RECOMPUTE)
        if self._position.phase is not None or self._open_if_needed(params):
            self._coordinator.fetch(kind, params, stream)
        self._policy.claim(params, call_id, stream)

    def refetch(self, params: Sequence[Zero3Param], call_id: int) -> None:
        """As ``fetch``, for weights that are found missing anywhere but at the start of their module's call."""
        stream = current_stream()
        if self._position.phase is not None or (self._states.lacking(params) and self._open_if_needed(params)):
            self._coordinator.fetch(Kind.REFETCH, params, stream)
        self._policy.claim(params, call_id, stream)

    def note_backward(self) -> None:
        """Backward has reached a module."""
        if self._policy.is_evaluating:
            self._trains_in_eval_mode = not self._model.training
            self._policy.end_evaluation()

    def expect_gradients(self) -> None:
        if self._position.phase is None:
            self._open_backward()

    def end_backward(self) -> None:
        self._close_backward()
        if self._position.phase is None:
            self._policy.release_idle()
        self._measure_peak()

    def begin_step(self, optimizer: Any) -> None:
        self._coordinator.abandon()
        self._coordinator.agree_on_phase(Status(Phase.STEP))
        if self._scatterer is not None:
            self._scatterer.in_flight.drain()
            self._scatterer.partition.restore()
        if self.cache is not None:
            self.cache.begin_step(optimizer)

    def end_update(self) -> None:
        """Gathers the persistent weights together. DeepSpeed would spend a collective on each.

        DeepSpeed is left the weights under hpZ, whose secondary shards are old, and those that autocast would round.
        """
        plain = (p for p in self._stale.persistent if p.ds_zero_param_process_group is None and not is_gathered(p))
        self._on_demand.gather_and_keep([p.ds_id for p in plain if gather_dtype(p) is p.ds_tensor.dtype])
        if self.cache is not None:
            self.cache.budget.end_step()

    def end_step(self) -> None:
        self._stale.watch()

    def end_checkpoint(self) -> None:
        """DeepSpeed has dropped hpZ's secondary shards, and gathered the persistent weights."""
        self._coordinator.forget_secondary_shards()
        self._stale.watch()

    def release_all(self) -> None:
        """DeepSpeed is about to release every weight."""
        self._policy.release_all()
        if self.cache is not None:
            self.cache.release()
        self._stale.clear()

    def _open_forward(self) -> None:
        coordinator, read_by_script = self._coordinator, self._on_demand.read_by_script
        agreed = self._agree_on_call(Phase.FORWARD)
        # An evaluation must stay on its plan, to keep the weights that stock keeps.
        if agreed is not None and coordinator.has_learned and not agreed.least.is_evaluating:
            coordinator.has_learned = False
            if regrouped := self._groups.regroup(self._ranks, read_by_script):
                coordinator.expect_new_groups(regrouped)
        if agreed is not None and self.cache is not None:
            self.cache.choose(self._planner.fetched_ids(), excluded=read_by_script)
        self._outermost_has_no_phase = False
        coordinator.start(Phase.FORWARD, agreed, bool(agreed and (agreed.most.has_written_shards or self.cache)))

    def _open_call(self) -> None:
        if self._outermost not in self._module_indices:
            self._module_indices = {module: index for index, module in enumerate(self._model.modules())}
        phase = Phase.CALL + self._module_indices.get(self._outermost, 0)
        agreed = self._agree_on_call(phase)
        self._outermost_has_no_phase = False
        self._coordinator.start(phase, agreed, bool(agreed and agreed.most.has_written_shards))

    def _agree_on_call(self, phase: int) -> StatusRange | None:
        """If all ranks make this call, they release their stale copies. See Note [No stale copy]."""
        status = Status(
            phase, is_evaluating=self._policy.is_evaluating, has_written_shards=bool(self._stale.unreported)
        )
        agreed = self._coordinator.agree_on_phase(status)
        if agreed is not None and agreed.most.has_written_shards:
            self._stale.release(self._ranks)
        return agreed

    def _open_backward(self) -> None:
        hooks = self._scatterer.gradients.hooks if self._scatterer is not None else None
        accumulates, has_hooks = torch_private.backward_accumulates(), hooks is not None and hooks.has_hooks()
        agreed = self._coordinator.agree_on_phase(Status(Phase.BACKWARD, accumulates=accumulates, has_hooks=has_hooks))
        assert agreed is not None
        if hooks is not None:
            hooks.begin_backward(bool(agreed.most.has_hooks))
        self._follows_backward = True
        self._coordinator.start(Phase.BACKWARD, agreed)
        if torch_private.in_backward() and (hooks is None or not accumulates):  # the engine has no epilogue for it
            torch_private.after_this_backward(self._close_backward)

    def _close_backward(self) -> None:
        """A backward inside a forward belongs to the forward's phase."""
        if self._position.phase == Phase.BACKWARD:
            self._coordinator.close()

    def _open_if_needed(self, params: Sequence[Zero3Param]) -> bool:
        """Returns whether it has opened a phase. See Note [Calls without a phase]."""
        in_backward = torch_private.in_backward()
        if (self._outermost_has_no_phase or not in_backward) and all(map(is_gathered, params)):
            return False
        if in_backward:
            self._open_backward()
        else:
            self._open_call()
        return True

    def _measure_peak(self) -> None:
        if self.cache is not None:
            self.cache.budget.measure()

    def _serve_read(self, param: Zero3Param) -> None:
        """See Note [Reads and edits]. DeepSpeed may have gathered the weight since we released it."""
        if not is_gathered(param) and (blocked := self._coordinator.serve_read(param.ds_id)) is not None:
            names = (name for name, other in self._model.named_parameters() if other is param)
            raise RuntimeError(
                f"The script reads the weight {next(names, param.ds_id)}, which ZeRO-3 has released until backward. "
                f"Gathering it takes every rank, and rank {blocked} has ended, or gone on to another collective. "
                "Read it on every rank, or inside `with deepspeed.zero.GatheredParameters(weight):` on every rank."
            )
