# SPDX-License-Identifier: Apache-2.0
"""Runs a ``GatherPlan`` for the ZeRO-3 parameter coordinator, which still records and checks the trace.

Note [Prefetch is private]
    A prefetched weight stays ``NOT_AVAILABLE`` until its module claims it. Other code that wants it meanwhile, such
    as ``GatheredParameters``, gathers its own copy and never meets a weight in flight. Partitioning that copy may
    change the shard, so it discards ours.
"""

from collections.abc import Sequence
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.compiler import lazy_disable
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR, ZeroParamStatus
from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params, update_recompute_parameters
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.utils import is_quantized_param
from deepspeed.utils import z3_leaf_module

from .gather_plan import GatherPlan, Limits, Step, Weight, auto_prefetch_bytes
from .overlay_report import fix_applies, report
from .stream_events import Stream
from .weight_gather import BATCH_BYTES_PER_RANK, WeightGatherer, gathered_bytes


class GatherSchedule:
    """Each parameter that it has gathered carries the ``GatheredWeight`` as ``ds_gathered``."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._gatherer = WeightGatherer(limits.batch_bytes)
        self._trace: Sequence[Any] | None = None
        self._plan: GatherPlan | None = None
        self._planned: dict[int, Any] = {}
        self._prefetched: dict[int, Any] = {}
        self._recomputes: dict[int, bool] = {}

    def fetch(
        self, module: Any, forward: bool, step: int, trace: Sequence[Any] | None, in_backward: dict[int, Any]
    ) -> None:
        """Make the weights of ``module`` readable on the current stream, and prefetch.

        ``trace`` is the complete trace, if there is one. ``in_backward`` holds the modules whose backward is running.
        """
        recompute = forward and torch._C._current_graph_task_id() != -1
        if trace is not self._trace:
            self._replan(trace)
        params = _params_of(module)
        upcoming = []
        if self._plan is None:
            self._recomputes[step] = recompute
        else:
            upcoming = [self._planned[ds_id] for ds_id in self._plan.prefetch[step]]
        if not params and not upcoming:
            return
        stream = get_accelerator().current_stream()
        self._start(params, stream)
        self._start(upcoming, stream)
        for param in params:
            param.ds_active_sub_modules.add(module.ds_id)
            if recompute and in_backward and not param.requires_grad:
                # A frozen weight may get no backward hook of its own, so the innermost running backward releases it.
                update_recompute_parameters(in_backward[next(reversed(in_backward))], param)
            self._claim(param, stream)

    @lazy_disable
    def releasable(self, module: Any, steps_done: int) -> set[int]:
        """The ids of the weights to release now that ``module`` has run. Needs a complete trace."""
        return {
            param.ds_id
            for param in _params_of(module)
            if not param.ds_persist
            and not getattr(param, DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR, 0)  # the user may have edited it
            and not (self._plan and self._plan.keeps(param.ds_id, steps_done))
        }

    @lazy_disable
    def release(self, param: Any) -> bool:
        """Release ``param`` unless a module is using it. Returns False if it was gathered elsewhere."""
        gathered = getattr(param, "ds_gathered", None)
        if gathered is None or gathered.unclaimed is not None:
            return False
        if not param.ds_active_sub_modules:
            param.ds_gathered = None
            param.ds_status = ZeroParamStatus.NOT_AVAILABLE
            param.data = param.data.new_empty(0)
        return True

    def discard_prefetched(self) -> None:
        for param in self._prefetched.values():
            if param.ds_gathered is not None and param.ds_gathered.unclaimed is not None:
                param.ds_gathered.disown(param)
        self._prefetched.clear()

    def _replan(self, trace: Sequence[Any] | None) -> None:
        self._trace, self._plan, self._planned = trace, None, {}
        if trace is not None:
            steps = []
            for index, module in enumerate(trace):
                params = _params_of(module)
                self._planned.update((param.ds_id, param) for param in params)
                weights = [Weight(p.ds_id, p.ds_numel, gathered_bytes(p), p.ds_persist) for p in params]
                steps.append(Step(weights, self._recomputes.get(index, False)))
            self._plan = GatherPlan(steps, self.limits)

    def _start(self, params: list[Any], stream: Stream) -> None:
        missing = [
            param
            for param in params
            if param.ds_status is ZeroParamStatus.NOT_AVAILABLE and getattr(param, "ds_gathered", None) is None
        ]
        if missing:
            for param, gathered in self._gatherer.start(missing, stream):
                param.ds_gathered = gathered
                self._prefetched[param.ds_id] = param

    def _claim(self, param: Any, stream: Stream) -> None:
        if param.ds_status is ZeroParamStatus.INFLIGHT:
            raise RuntimeError(f"a module needs {param.ds_summary()}, whose all-gather nobody has waited for")
        gathered = getattr(param, "ds_gathered", None)
        if gathered is not None:
            gathered.wait(stream)
            if param.ds_status is ZeroParamStatus.NOT_AVAILABLE:
                param.data, gathered.unclaimed = gathered.unclaimed, None
                param.ds_status = ZeroParamStatus.AVAILABLE
                self._prefetched.pop(param.ds_id, None)


def _params_of(module: Any) -> list[Any]:
    by_id = {param.ds_id: param for param in iter_params(module, recurse=z3_leaf_module(module))}
    return [by_id[ds_id] for ds_id in sorted(by_id)]


def attach_gather_schedule(engine: Any, optimizer: Any) -> None:
    offload = getattr(optimizer, "parameter_offload", optimizer)
    if not isinstance(offload, DeepSpeedZeRoOffload):
        return
    config = engine._config.zero_config
    params = list(engine.module.parameters())
    trains = optimizer is not offload
    obstacles = {
        type(optimizer).__name__: trains and type(optimizer) is not DeepSpeedZeroOptimizer_Stage3,
        "a world size of 1": all(param.ds_zero_partition_world_size == 1 for param in params),
        "parameter offload": offload.offload_device is not None,
        "NVMe offload": (trains and optimizer.swap_optimizer) or any(p.nvme_swapper is not None for p in params),
        "hpZ": any(param.ds_zero_param_process_group is not None for param in params),
        "quantized weights": config.zero_quantized_weights
        or config.zero_quantized_nontrainable_weights
        or any(map(is_quantized_param, params)),
        "quantized gradients": config.zero_quantized_gradients,
        "stage3_use_all_reduce_for_fetch_params": config.use_all_reduce_for_fetch_params,
        "stage3_module_granularity_threshold": offload.fast_sharding_for_leaf_module,
        "reduce_scatter=false": trains and not optimizer.reduce_scatter,
        "expert parallelism": engine.has_moe_layers,
    }
    if fix_applies(engine, "event_release", obstacles):
        limits = _limits(engine, offload)
        offload.param_coordinator.gather_schedule = GatherSchedule(limits)
        report(engine, f"event_release is on, prefetching {limits.prefetch_bytes / 1e6:,.0f} MB ahead")


def _limits(engine: Any, offload: Any) -> Limits:
    params = list(engine.module.parameters())
    element_size = max(params, key=gathered_bytes).ds_tensor.element_size()
    batch_bytes = BATCH_BYTES_PER_RANK * dist.get_world_size()
    prefetch_bytes = engine._config.zero_overlay.prefetch_budget
    if prefetch_bytes is None:
        sizes = [sum(map(gathered_bytes, module.parameters(recurse=False))) for module in engine.module.modules()]
        prefetch_bytes = max(auto_prefetch_bytes(sizes), offload._prefetch_bucket_sz * element_size)
    if offload._prefetch_bucket_sz == 0:
        prefetch_bytes = 0
    prefetch_bytes = min(prefetch_bytes, offload._max_available_parameters_in_numel * element_size)
    if prefetch_bytes:
        batch_bytes = min(batch_bytes, prefetch_bytes // 2)
    if engine.zero_allgather_sequential():
        batch_bytes = 0
    return Limits(
        prefetch_bytes, batch_bytes, offload._max_available_parameters_in_numel, offload._max_reuse_distance_in_numel
    )
