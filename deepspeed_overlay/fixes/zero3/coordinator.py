# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Takes all ranks through each phase of a ZeRO-3 pass with the same collectives, whichever modules each of them runs.

Note [One order of collectives]
    What a rank sends depends only on what all ranks have agreed: the phase's execution order, and the weights that all
    had in memory as it opened. It never depends on the modules that this rank runs, or on the copies that it has. So:

    - A rank makes every gather and reduction of the plan, in order. For a module that it skips it gathers all the
      same, and for a gradient that it lacks it sends zeros. If it has a weight already, it drops the new copy.
    - A rank that needs something else has a trace miss. It first makes all the planned collectives that are left, and
      then asks for what it needs. The other ranks hear of that as they close the phase, and all add this rank's trace
      to the execution order. See Note [On-demand fetches].
    - Between phases, no rank sends anything without a metadata all-reduce before it.

Note [Small models]
    Stock leaves a model that fits its reuse distance gathered from a forward until the backward. Further forwards then
    make no collective, so scripts make them on one rank alone. We keep such a model gathered for just as long.

Note [A forward that raises]
    A forward may raise on one rank after its last gather, as in the loss, and the script may then have the ranks vote
    to skip the batch. The other ranks are in the all-reduce that closes the phase, which must go before that vote. So
    a rank with nothing else to send takes part in it. It doesn't wait for the result, since the other ranks may never
    come, and its error would then never show. Nor can it join in what follows that all-reduce, so the ranks learn
    nothing from this phase. It takes no part if the other ranks may still have a collective of the model's to make,
    which the script's handler may then make too.
"""

from collections.abc import Collection, Sequence

from ..common.rank_sync import RankSync, digest
from ..common.sharded_params import gathered_bytes
from ..common.streams import Stream, current_stream
from ..common.torch_private import OutOfMemoryError, count_collectives
from ..common.upstream_types import Zero3Param
from .deadlocks import DeadlockCheck
from .gradients import UnreducedGradients
from .metadata import MetadataExchange, Status, StatusRange
from .on_demand import OnDemand
from .param import ParamStates
from .pending import PendingCollectives
from .plan.cursor import PlanCursor, Retention
from .plan.exec_order import Kind, TraceEntry
from .plan.planner import Phase, PhaseKey, PhasePlan, Planner
from .plan_runner import PlanRunner
from .position import Position
from .registry import ParamRegistry
from .release_policy import ReleasePolicy
from .resident_set import ResidentSet
from .trace import Trace


class _ModelCollectives:
    """What is known of the model's own collectives. They are seen between on-demand requests, as in the first pass."""

    def __init__(self) -> None:
        self.are_made = False  # in any phase so far
        self.follow_the_last_gather = False  # whether a forward has made one after its last all-gather
        self.count_after_request: int | None = None  # of all collectives, at this phase's latest request

    def note_since_request(self) -> bool:
        """Returns whether the model has begun one since that request."""
        has_begun = self.count_after_request is not None and self.count_after_request != count_collectives()
        self.are_made |= has_begun
        return has_begun


class Coordinator:
    """The phases of one engine, as the ranks open and close them together. It follows the plan, and serves misses.

    A phase goes through these states:

    - Agreed, after ``agree_on_phase``. ``_plan`` is set, unless only some ranks are in the phase.
    - Open, after ``start``. ``_unclosed`` and the position's ``phase`` are set. The position has a ``cursor`` for as
      long as this rank follows the plan, and none while it fetches on demand.
    - Failed, after ``abandon``. Only ``_unclosed`` is still set.
    - Closed, after ``close``. The cursor stays, since it tells which weights the next phase will reuse.
    """

    def __init__(
        self,
        params: ParamRegistry,
        states: ParamStates,
        gradients: UnreducedGradients | None,
        planner: Planner,
        position: Position,
        pending: PendingCollectives,
        on_demand: OnDemand,
        policy: ReleasePolicy,
        metadata: MetadataExchange,
        deadlocks: DeadlockCheck,
        ranks: RankSync,
    ) -> None:
        self.ranks_differ = False  # whether they have ever run different modules
        self.has_learned = False  # whether an execution order has grown since the groups were last looked for
        self._params, self._states, self._gradients = params, states, gradients
        self._planner, self._position, self._policy = planner, position, policy
        self._pending, self._on_demand, self._runner = pending, on_demand, PlanRunner(pending, gradients, policy)
        self._metadata, self._deadlocks, self._ranks = metadata, deadlocks, ranks
        self._model_collectives = _ModelCollectives()
        self._begins_pass = False  # whether the next phase does
        self._backwards = 0  # since the last forward
        # These describe the latest phase.
        self._plan: PhasePlan | None = None  # None if only some ranks are in the phase
        self._resident = ResidentSet()  # on this rank, as the phase was agreed on
        self._unclosed: int | None = None  # the phase, until it is closed, even if it has raised
        self._trace = Trace()
        self._script_had_hooks = False  # on gradients, as the phase opened
        self._unplanned_bytes = 0  # of gradients

    @property
    def has_all_ranks(self) -> bool:
        """Whether all ranks are in the latest phase."""
        return self._plan is not None

    @property
    def may_reduce_anywhere(self) -> bool:
        """Whether launching a bucket in the middle of a module leaves the collectives in one order on all ranks."""
        return self._position.is_on_plan and not self._model_collectives.are_made

    def begin_pass(self) -> None:
        self._begins_pass = True

    def agree_on_phase(self, status: Status) -> StatusRange | None:
        """Waits for all ranks to open a phase, as ``OnDemand.open_phase`` does.

        Call ``start`` next, unless the phase is the optimizer's step.
        """
        self.close()
        position = self._position
        self._resident = ResidentSet.of_this_rank(self._params, self._states)
        frozen = frozenset([ds_id for ds_id, param in self._params.items() if not param.requires_grad])
        status = status._replace(resident=digest(self._resident), frozen=digest(frozen), begins_pass=self._begins_pass)
        agreed, self._plan, position.cursor = self._on_demand.open_phase(status), None, None
        if agreed is None:
            self._begins_pass &= status.phase != Phase.FORWARD  # the other ranks are still in their pass
            return None
        most = agreed.most
        if status.phase != Phase.BACKWARD or most.begins_pass:
            self._backwards = 0
        if status.phase != Phase.STEP:
            key = PhaseKey(status.phase)
            if status.phase == Phase.BACKWARD:
                key = PhaseKey(status.phase, (self._backwards, most.frozen, most.accumulates, most.has_hooks))
                self._backwards += 1
                position.small_model = self._find_small_model()
            if most.begins_pass:
                self._begins_pass, position.reused_before_regrouping = False, None
            self._plan = self._planner.enter(key, bool(most.begins_pass))
        return agreed

    def expect_new_groups(self, ids: Collection[int]) -> None:
        """Every rank calls this before ``start``. The pass then runs on demand, and learns these weights' use."""
        self._position.reused_before_regrouping = self._planner.reused_ids()
        self._planner.retire(lambda entry: entry.kind != Kind.GRADIENT and any(ds_id in ids for ds_id in entry.ids))

    def start(self, phase: int, agreed: StatusRange | None, resident_set_changed: bool = False) -> None:
        """Opens the phase for which ``agree_on_phase`` has returned ``agreed``."""
        position, params = self._position, self._params
        self._policy.begin_phase()
        position.phase = self._unclosed = phase
        self._trace, self._unplanned_bytes, self._model_collectives.count_after_request = Trace(), 0, None
        self._script_had_hooks = self._gradients is not None and self._gradients.hooks.may_look
        if self._plan is None or agreed is None:  # Note [Calls without a phase]
            position.required = self._kept_for_backward().union(params.gathered_ids())
            return
        resident, differs = self._resident, agreed.least.resident != agreed.most.resident
        if resident_set_changed:
            resident = ResidentSet.of_this_rank(params, self._states)
            differs = self._ranks.differs(digest(resident))
        if differs:
            resident = resident.shared_by_all(self._ranks)
        self._pending.secondary = resident.secondary
        if position.reused_before_regrouping is None and not self._plan.order.is_erratic:
            pinned, is_evaluating = resident.pinned | self._kept_for_backward(), bool(agreed.least.is_evaluating)
            retention = Retention(pinned, self._states.cached_ids, self._on_demand.read_by_script, is_evaluating)
            position.cursor = PlanCursor(self._plan, resident.resident, retention)
            position.is_on_plan, position.required = True, position.cursor.required
        else:
            self._trace.has_missed, position.required = True, self._kept_for_backward()
            position.required.update(ds_id for ds_id, param in params.items() if param.ds_persist)

    def fetch(self, kind: Kind, params: Sequence[Zero3Param], stream: Stream) -> None:
        """Gathers those of ``params`` that this rank lacks, and prefetches whatever the plan has next."""
        if needed := self._states.lacking(params) if kind is Kind.REFETCH else params:
            self._advance_to(kind, needed, stream)
        while missing := self._states.lacking(params):
            if self._position.is_on_plan:  # the script has had DeepSpeed release them
                self._advance_to(Kind.REFETCH, missing, stream)
            else:
                self._request(weights=[param.ds_id for param in missing])

    def reduce(self, ids: list[int]) -> None:
        """These gradients have become ready. Launches the buckets that they complete."""
        gradients, cursor = self._gradients, self._position.cursor
        assert gradients is not None
        # Hooks that the script adds in the middle of a phase change when gradients are ready, for this phase only.
        if self._script_had_hooks == gradients.hooks.may_look:
            self._trace.add_gradients(ids)
        for ds_id in ids:
            if cursor is not None and not cursor.has_buckets_for(ds_id, gradients.count_ready(ds_id)):
                self._trace.has_missed = True
                self._unplanned_bytes += gathered_bytes(self._params[ds_id])
        if self._unplanned_bytes > self._planner.limits.outlier_bytes:  # a few can wait for the end of the phase
            self._leave_plan()
        if self._position.cursor is not None:
            self._runner.reduce_due(self._position.cursor, only_complete=True)
        elif due := self._planner.worth_sending(gradients.ready_ids()):
            self._request(gradients=due)

    def serve_read(self, ds_id: int) -> int | None:
        """Has all ranks gather a weight that the script reads here. Returns a rank that can't, if there is one."""
        is_unexpected = self._position.phase is None or self._model_collectives.are_made
        if is_unexpected and (blocked := self.find_blocked_rank()) is not None:
            return blocked
        if self._position.phase is None:
            self._on_demand.request(Status(Phase.CALL, is_working=1), reads=[ds_id])
        else:
            self._leave_plan()
            self._request(reads=[ds_id])
        return None

    def find_blocked_rank(self) -> int | None:
        """Waits until the other ranks can join an all-reduce that they don't expect, or one is known not to come."""
        if self._position.phase is None:
            self.close()  # a phase that has raised
        self._pending.launch(current_stream())  # Note [A launch that raises]
        return self._deadlocks.block_until_all_can_join()

    def forget_secondary_shards(self) -> None:
        self._pending.forget_secondary_shards()

    def abandon(self) -> None:
        """Marks the open phase, if there is one, as failed. That makes no collective, since this rank may be alone.

        The all-reduce that closes the phase is made when this rank opens the next one.
        """
        self._position.phase = None
        if self._gradients is not None:
            self._gradients.abandon()

    def abandon_forward(self) -> None:
        """As ``abandon``. See Note [A forward that raises]."""
        phase, cursor, own = self._position.phase, self._position.cursor, self._model_collectives
        assert phase is not None
        model_may_communicate = own.follow_the_last_gather or (own.are_made and (not cursor or cursor.fetches_left))
        try:
            if not model_may_communicate and self._pending.is_empty() and (cursor is None or cursor.has_sent_all()):
                self._metadata.send_without_waiting(self._finish_plan(phase, has_raised=True))
                self._position.is_on_plan = False  # this rank is now where the ranks are that have closed the phase
        finally:
            self.abandon()

    def close(self) -> None:
        """Ends the latest phase, if it hasn't ended, and lets its execution order learn from the ranks' traces."""
        if (phase := self._unclosed) is None:
            return
        position = self._position
        has_raised, position.phase, self._unclosed = position.phase is None, phase, None
        if not has_raised and self._model_collectives.note_since_request():
            self._model_collectives.follow_the_last_gather |= phase == Phase.FORWARD
        try:
            least, most = self._on_demand.close_phase(self._finish_plan(phase, has_raised))
        except OutOfMemoryError:  # the other ranks are still waiting for this rank to close the phase
            self._unclosed = phase
            self.abandon()
            raise
        finally:
            if self._unclosed is None:
                position.phase, position.is_on_plan, self._pending.secondary = None, False, ()
        if has_raised:
            self._states.discard_prefetched()
        # If only some ranks have raised, nothing is learned, unless their gathered weights differ and must be evened.
        if self._plan is not None and (least.has_raised == most.has_raised or least.resident != most.resident):
            self._learn(self._plan, least, most)

    def _learn(self, plan: PhasePlan, least: Status, most: Status) -> None:
        self.ranks_differ |= least.modules != most.modules
        if not most.missed_trace:
            plan.order.note_waste(bool(least.wasted_much) and not self.ranks_differ)
        if self._trace.update(plan.order, self._position.cursor, most, self._ranks):
            self._planner.replan(plan)
        self.has_learned |= bool(most.missed_trace)
        if most.missed_trace or least.resident != most.resident:
            self._policy.keep_the_same_as_other_ranks(self._ranks)

    def _finish_plan(self, phase: int, has_raised: bool) -> Status:
        """Makes the plan's remaining collectives. Returns the status with which to close the phase."""
        status = Status(phase, missed_trace=self._trace.has_missed, modules=self._trace.digest_of_modules())
        if (cursor := self._position.cursor) is not None:
            self._runner.run_to_end(cursor)
            wasted_much = not (self.ranks_differ or has_raised) and cursor.has_wasted_much(self._params.weight_of)
            status = status._replace(skipped=cursor.has_skipped, wasted_much=wasted_much)
        if phase != Phase.BACKWARD:  # after which every rank releases what it has kept
            status = status._replace(resident=digest(self._params.gathered_ids()))
        return status

    def _advance_to(self, kind: Kind, params: Sequence[Zero3Param], stream: Stream) -> None:
        ids, cursor = tuple([param.ds_id for param in params]), self._position.cursor
        entry = None if cursor is None else self._runner.run_to(cursor, kind, ids, stream)
        if entry is None:
            self._leave_plan()
            self._params.update(zip(ids, params, strict=True))
        self._trace.add(entry or TraceEntry(kind, ids, self._policy.ids_in_use(params)))

    def _leave_plan(self) -> None:
        """After a trace miss. The rest of this rank's phase runs on demand."""
        position = self._position
        if position.cursor is not None:
            self._runner.run_to_end(position.cursor)
            position.cursor, position.is_on_plan, position.required = None, False, self._kept_for_backward()
            self._trace.has_missed = True
            self._policy.leave_plan()

    def _request(self, weights: Sequence[int] = (), gradients: Sequence[int] = (), reads: Sequence[int] = ()) -> None:
        assert self._position.phase is not None
        self._model_collectives.note_since_request()
        self._on_demand.request(Status(self._position.phase, is_working=1), weights, gradients, reads)
        self._model_collectives.count_after_request = count_collectives()

    def _find_small_model(self) -> frozenset[int]:
        """The weights of the model's forward if Note [Small models] applies, and otherwise none."""
        used = frozenset(self._planner.forward_ids() or self._params)
        is_small = self._planner.limits.stock_keeps_all(sum([self._params[ds_id].ds_numel for ds_id in used]))
        return used if is_small else frozenset()

    def _kept_for_backward(self) -> set[int]:
        return set(self._position.small_model if self._position.phase == Phase.FORWARD else ())
