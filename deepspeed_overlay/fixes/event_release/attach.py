# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides whether a ZeRO-3 engine gets the gather schedule, and with which limits."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

from ..common import upstream_state
from ..common.consensus import Consensus
from ..common.coverage import ONE_RANK, Obstacles, fix_applies
from ..common.engine_log import report, report_lost_gains
from ..common.first_steps import Remedy, watch_first_steps
from ..common.hook_watch import HookWatch
from ..common.rank_check import state_terms
from ..common.settings import Share
from ..common.stall_watch import watch_for_stalls
from ..common.streams import BATCH_BYTES_PER_RANK, communication_stream
from ..common.wait_clock import Cause
from .budget import bytes_allowed
from .gather import WeightGatherer, gathered_bytes
from .gradients import GradientRelease
from .module_hooks import ModuleHooks
from .plan import Limits, auto_prefetch_bytes
from .schedule import GatherSchedule


def attach_gather_schedule(engine: Any, optimizer: Any, more_obstacles: Obstacles = ()) -> None:
    offload = getattr(optimizer, "parameter_offload", optimizer)
    if not isinstance(offload, DeepSpeedZeRoOffload):
        return
    params = list(engine.module.parameters())
    trains = optimizer is not offload
    obstacles = {
        type(optimizer).__name__: trains and type(optimizer) is not DeepSpeedZeroOptimizer_Stage3,
        ONE_RANK: all(dist.get_world_size(param.ds_process_group) == 1 for param in params),
        "NVMe offload": any(param.nvme_swapper is not None for param in params),  # zero.Init may have another config
        "quantized weights": any(map(upstream_state.is_quantized, params)),
        "expert parallelism": engine.has_moe_layers,
        "another engine that gathers for this model": hasattr(vars(engine.module).get("pre_bwd_fn"), "offload"),
    }
    coordinator = offload.param_coordinator
    if fix_applies(engine, "event_release", obstacles, more_obstacles):
        limits = _limits(engine, offload)
        gatherer = WeightGatherer(limits.batch_bytes, limits.launch_bytes)
        budget = engine._config.zero_overlay.memory_budget
        budget_bytes = None if budget is None else bytes_allowed(budget)
        terms = {"coalesced": gatherer.coalesces, "has_memory_budget": budget is not None}
        state_terms(engine, "event_release", **vars(limits), **terms)
        consensus = Consensus(max((p.ds_process_group for p in params), key=dist.get_world_size), gatherer.stream)
        gradients = _attach_gradient_release(engine, optimizer, limits) if trains else None
        schedule = GatherSchedule(offload.module, limits, gatherer, consensus, gradients, budget_bytes)
        coordinator.module_hooks = ModuleHooks(offload.module, schedule, gradients)
        watch_for_stalls(engine, coordinator.module_hooks.activity, schedule.convoy.rounds.meetings.deadlocks.answer)
        coordinator.fences_shard_writes = False  # the schedule orders its own gathers
        for handle in (*offload.forward_hooks, *offload.backward_hooks):
            handle.remove()
        offload.forward_hooks, offload.backward_hooks = coordinator.module_hooks.register(offload.module), []
        within = "" if budget_bytes is None else f", and keeping weights within a peak of {budget_bytes / 1e9:.3g} GB"
        report(engine, f"event_release is on, prefetching {limits.prefetch_bytes / 1e6:,.0f} MB ahead{within}")
        report_lost_gains(engine)
        if trains:
            watch_first_steps(engine, list(_remedies(engine, budget_bytes)))
    else:
        coordinator.fences_shard_writes = engine._config.zero_overlay.event_release
        if coordinator.fences_shard_writes:  # this shortcut lets a gather refill memory that compute still reads
            coordinator.fast_sharding_for_leaf_module = False


def begin_zero3_forward(engine: Any) -> None:
    """Call as the engine's forward begins."""
    optimizer = engine.optimizer
    coordinator = getattr(getattr(optimizer, "parameter_offload", optimizer), "param_coordinator", None)
    if coordinator is not None and coordinator.module_hooks is not None:
        coordinator.module_hooks.begin_engine_forward(is_whole_step=engine.is_gradient_accumulation_boundary())


def _remedies(engine: Any, budget_bytes: int | None) -> Iterator[Remedy]:
    if (budget_bytes or 0) < bytes_allowed(Share(0.8)):
        yield Remedy(Cause.WEIGHTS, '"zero_overlay": {"memory_budget": "85%"}', bytes_allowed(Share(0.2)))
    if not engine.zero_overlap_comm() and not get_accelerator().is_synchronized_device():
        yield Remedy(Cause.GRADIENTS, '"overlap_comm": true')


def _attach_gradient_release(engine: Any, optimizer: Any, limits: Limits) -> GradientRelease:
    """Goes with the gather schedule: each lets the host run ahead, which the other's stock form can't bound."""
    upstream_state.take_over_gradients(optimizer)
    budget = engine._config.zero_overlay.reduce_budget
    gradients = optimizer.gradient_release = GradientRelease(
        optimizer,
        HookWatch(engine, optimizer),
        limits.prefetch_bytes if budget is None else budget,
        limits.outlier_bytes,
        limits.group_bytes,
    )
    state_terms(engine, "its gradients", reduce_bucket_size=optimizer.reduce_bucket_size)
    if engine.zero_overlap_comm() and optimizer.reduce_and_partition_stream is not None:
        optimizer.reduce_and_partition_stream = communication_stream()
    return gradients


def _bytes_of(params: Iterable[Any]) -> int:
    """A model may hide some from DeepSpeed, by leaving them out of ``named_parameters``."""
    return sum(gathered_bytes(param) for param in params if hasattr(param, "ds_id"))


def _block_bytes(model: Any) -> int:
    """The largest block in the list of blocks that makes up most of the model, or the whole if there is none."""

    def size(module: Any) -> int:
        return _bytes_of(module.parameters())

    whole = size(model)
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)]
    stacks = [stack for stack in lists if 2 * size(stack) > whole]
    return max(map(size, stacks[-1].children()), default=whole) if stacks else whole


def _limits(engine: Any, offload: Any) -> Limits:
    params = list(engine.module.parameters())
    element_size = max(params, key=gathered_bytes).ds_tensor.element_size()
    batch_bytes = BATCH_BYTES_PER_RANK * dist.get_world_size()
    sizes = [_bytes_of(module.parameters(recurse=False)) for module in engine.module.modules()]
    block_bytes = _block_bytes(engine.module)
    typical_bytes = min(auto_prefetch_bytes(sizes), block_bytes)
    prefetch_bytes = engine._config.zero_overlay.prefetch_budget
    if prefetch_bytes is None:
        prefetch_bytes = max(typical_bytes, offload._prefetch_bucket_sz * element_size)
    if offload._prefetch_bucket_sz == 0:
        prefetch_bytes = 0
    prefetch_bytes = min(prefetch_bytes, offload._max_available_parameters_in_numel * element_size)
    if prefetch_bytes:
        batch_bytes = min(batch_bytes, prefetch_bytes // 2)
    # A dense block is a little more than its three largest modules. One of many experts is too much to hold at once.
    group_bytes = min(block_bytes, 3 * min(typical_bytes, prefetch_bytes) // 2)
    group_bytes = min(group_bytes, offload._max_available_parameters_in_numel * element_size // 2)
    if engine.zero_allgather_sequential():
        batch_bytes = group_bytes = 0
    return Limits(
        prefetch_bytes,
        batch_bytes,
        max(prefetch_bytes, typical_bytes),
        offload._max_available_parameters_in_numel,
        offload._max_reuse_distance_in_numel,
        offload._prefetch_bucket_sz,
        group_bytes,
    )
