# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides whether a ZeRO-3 engine gets the fix, and builds its parts, each from those before it."""

from collections.abc import Iterator
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

from ..common import upstream_state
from ..common.by_node import ByNode
from ..common.c10d import size_of
from ..common.collectives import FLAT, can_coalesce
from ..common.coverage import ONE_RANK, Obstacles, fix_applies, forward_communicates, offloads_weights
from ..common.engine_log import report, report_lost_gains
from ..common.memory import bytes_allowed
from ..common.nodes import choose_collectives
from ..common.rank_check import state_terms
from ..common.rank_sync import RankSync
from ..common.streams import Stream, communication_stream
from ..common.wait_clock import Cause
from ..diagnostics.first_steps import Remedy, larger_budget, watch_first_steps
from ..diagnostics.stall_watch import watch_for_stalls
from ..guards.backward_hooks import HookWatch
from .all_gather import AllGatherer
from .calls import BackwardCalls
from .coordinator import Coordinator
from .deadlocks import DeadlockCheck
from .gradients import UnreducedGradients
from .hooks import ModuleHooks
from .inner_hooks import InnerHooks, accept_gradients_while_released
from .metadata import MetadataExchange
from .on_demand import OnDemand
from .param import ParamStates
from .param_cache import ParamCache
from .param_group import GroupFinder
from .pending import PendingCollectives
from .phases import Phases
from .plan.planner import Planner
from .plan.prefetch import Limits
from .position import Position
from .reduce_scatter import ReduceScatterer
from .reducer import Reducer
from .registry import ParamRegistry
from .release_policy import ReleasePolicy
from .sizes import choose_limits, make_bucket_planner

MOST_RANKS_WITH_STOCKS_BITS = 2  # on more, the order of a sum already depends on an element's place in its collective


def set_up_zero3(engine: Any, optimizer: Any, more_obstacles: Obstacles = ()) -> None:
    """Gives the model our hooks and ``optimizer`` its reducer, unless something stands in the way."""
    offload = getattr(optimizer, "parameter_offload", optimizer)
    if not isinstance(offload, DeepSpeedZeRoOffload):
        return
    params = list(engine.module.parameters())
    trains = optimizer is not offload
    obstacles = {
        type(optimizer).__name__: trains and type(optimizer) is not DeepSpeedZeroOptimizer_Stage3,
        ONE_RANK: not offloads_weights(engine) and all(size_of(param.ds_process_group) == 1 for param in params),
        "NVMe offload": any(param.nvme_swapper is not None for param in params),  # zero.Init may have another config
        "quantized weights": any(map(upstream_state.is_quantized, params)),
        "expert parallelism": engine.has_moe_layers,
        "another engine that gathers for this model": hasattr(vars(engine.module).get("pre_bwd_fn"), "offload"),
    }
    stock_coordinator = offload.param_coordinator
    if not fix_applies(engine, "event_release", obstacles, more_obstacles):
        stock_coordinator.fences_shard_writes = engine._config.zero_overlay.event_release
        if stock_coordinator.fences_shard_writes:  # this shortcut lets a gather refill memory that compute still reads
            stock_coordinator.fast_sharding_for_leaf_module = False
        return
    limits = choose_limits(engine, offload)
    hooks = stock_coordinator.module_hooks = _build(engine, optimizer if trains else None, limits)
    stock_coordinator.fences_shard_writes = False  # our gathers wait for the writes by themselves
    for handle in (*offload.forward_hooks, *offload.backward_hooks):
        handle.remove()
    offload.forward_hooks, offload.backward_hooks = hooks.register(offload.module), []
    budget_bytes = _budget_bytes(engine)
    within = (
        "" if budget_bytes is None else f", and spending spare memory within a peak of {budget_bytes / 1e9:.3g} GB"
    )
    report(engine, f"event_release is on, prefetching {limits.prefetch_bytes / 1e6:,.0f} MB ahead{within}")
    report_lost_gains(engine)
    if trains:
        watch_first_steps(engine, list(_remedies(engine, optimizer, limits, hooks.phases)))


def begin_zero3_forward(engine: Any) -> None:
    """Call as the engine's forward begins."""
    optimizer = engine.optimizer
    coordinator = getattr(getattr(optimizer, "parameter_offload", optimizer), "param_coordinator", None)
    if coordinator is not None and coordinator.module_hooks is not None:
        coordinator.module_hooks.begin_engine_forward(is_whole_step=engine.is_gradient_accumulation_boundary())


def _build(engine: Any, optimizer: Any, limits: Limits) -> ModuleHooks:
    """``optimizer`` is None for an engine that doesn't train."""
    model = engine.module
    params = ParamRegistry(model)
    group = max((param.ds_process_group for param in model.parameters()), key=dist.get_world_size)
    keeps_stock_bits = size_of(group) <= MOST_RANKS_WITH_STOCKS_BITS
    _state_terms(engine, optimizer, limits)
    doubt = "the model has collectives of its own, which would run beside those by node"
    by_node = choose_collectives(engine, group, doubt if forward_communicates(engine) else None)

    # Weights and gradients on this rank.
    gatherer = AllGatherer(limits.message_bytes, limits.launch_bytes, by_node or FLAT)
    states = ParamStates(gatherer)
    scatterer = gradients = in_flight = buckets = None
    if optimizer is not None:
        if not keeps_stock_bits:
            optimizer._grad_acc_hooks += accept_gradients_while_released(model.parameters())
        scatterer = _make_scatterer(engine, optimizer, limits, by_node, gatherer.stream)
        gradients, in_flight = scatterer.gradients, scatterer.in_flight
        buckets = make_bucket_planner(optimizer, params, limits)

    # What the ranks agree on, and what they send.
    ranks, deadlocks = RankSync(group, gatherer.stream), DeadlockCheck(group)
    metadata = MetadataExchange(model, ranks, deadlocks)
    planner = Planner(params.weight_of, limits, buckets)
    position = Position(planner)
    pending = PendingCollectives(params, states, scatterer, metadata)
    on_demand = OnDemand(params, states, gradients, planner, pending, metadata, ranks)
    policy = ReleasePolicy(params, states, position, on_demand, in_flight, limits)
    coordinator = Coordinator(
        params, states, gradients, planner, position, pending, on_demand, policy, metadata, deadlocks, ranks
    )

    # What the script and DeepSpeed drive.
    groups = GroupFinder(model, params, limits.group_bytes)
    cache = None
    if (budget_bytes := _budget_bytes(engine)) is not None:
        cache = ParamCache(params, states, ranks, budget_bytes, limits.outlier_bytes, trains=optimizer is not None)
    phases = Phases(
        model, params, states, scatterer, planner, position, on_demand, policy, coordinator, groups, ranks, cache
    )
    reducer = None
    if scatterer is not None and buckets is not None:
        reducer = optimizer.reducer = Reducer(optimizer, scatterer, phases, coordinator, buckets.message_numel)
    inner_hooks = InnerHooks(keeps_stock_bits)
    backward_calls = BackwardCalls(phases, policy, reducer, inner_hooks)
    hooks = ModuleHooks(model, phases, position, policy, coordinator, groups, metadata, backward_calls, inner_hooks)
    watch_for_stalls(engine, hooks.activity, deadlocks.answer)
    return hooks


def _state_terms(engine: Any, optimizer: Any, limits: Limits) -> None:
    device = torch.device(get_accelerator().current_device_name())
    state_terms(engine, "event_release", **vars(limits), coalesced=can_coalesce(device))
    if optimizer is not None:
        state_terms(engine, "its gradients", reduce_bucket_size=optimizer.reduce_bucket_size)
    if _budget_bytes(engine) is not None:
        state_terms(engine, "its cache", has_memory_budget=True)


def _make_scatterer(
    engine: Any, optimizer: Any, limits: Limits, by_node: ByNode | None, gather_stream: Stream
) -> ReduceScatterer:
    """Our gathers let the host run ahead, which stock's reductions can't bound, so the two are replaced together."""
    upstream_state.take_over_gradients(optimizer)
    if by_node is not None:
        optimizer.reduce_and_partition_stream = gather_stream  # Note [One stream for all communicators]
    elif engine.zero_overlap_comm() and optimizer.reduce_and_partition_stream is not None:
        optimizer.reduce_and_partition_stream = communication_stream()
    budget = engine._config.zero_overlay.reduce_budget
    gradients = UnreducedGradients(optimizer, HookWatch(engine, optimizer))
    return ReduceScatterer(optimizer, gradients, limits.prefetch_bytes if budget is None else budget, by_node or FLAT)


def _budget_bytes(engine: Any) -> int | None:
    budget = engine._config.zero_overlay.memory_budget
    return None if budget is None else bytes_allowed(budget)


def _could_gather_less(engine: Any, limits: Limits, phases: Phases) -> bool:
    """Whether a larger budget would keep a weight that is now gathered more often than it changes."""
    if phases.cache is not None and not phases.cache.missing_bytes():
        return False
    params = list(engine.module.parameters())
    is_small = limits.stock_keeps_all(sum(getattr(param, "ds_numel", 0) for param in params))
    is_gathered_once = is_small and engine.gradient_accumulation_steps() == 1
    sharded = [param for param in params if not getattr(param, "ds_persist", True)]
    return any(not (is_gathered_once and param.requires_grad) for param in sharded)


def _remedies(engine: Any, optimizer: Any, limits: Limits, phases: Phases) -> Iterator[Remedy]:
    yield larger_budget(engine, Cause.WEIGHTS, lambda: _could_gather_less(engine, limits, phases))
    if (stream := optimizer.reduce_and_partition_stream) is not None and stream == get_accelerator().default_stream():
        yield Remedy(Cause.GRADIENTS, '"overlap_comm": true')
