"""Gives older releases what the mirrors and mechanisms expect of 0.20.3. Stock behaviour stays as it is.

Importing this declares its seams, before the mirrors declare theirs around them. Each block is named for the newest
supported release that needs it.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stage2
from deepspeed.utils import debug
from deepspeed.utils.timer import ThroughputTimer
from torch.utils.weak import WeakIdKeyDictionary

from ..fixes.common import upstream_state
from ..fixes.common.streams import Event
from ..seams import Stock, around, mangled, replace_global, supply
from .source_check import changed_function

RELEASE = tuple(map(int, deepspeed.__version__.partition("+")[0].split(".")))


def obstacles(engine: Any, optimizer: Any, fix: str) -> Iterator[str]:
    """What keeps ``fix`` from this engine on this build, though it wouldn't on 0.20.3."""
    if changed := changed_function(fix):
        yield f"this build's changes to {changed}"
    yield from (setting for setting, holds in _settings_that_differ(engine, optimizer, fix).items() if holds)


def sums_every_backward(engine: Any) -> bool:
    """Otherwise a second ``loss.backward()`` in a step's first micro-batch would replace the first one's gradients."""
    optimizer = engine.optimizer
    overwrites = (
        optimizer.gradient_release is None if isinstance(optimizer, Stage3) else engine.zero_use_cpu_optimizer()
    )
    return RELEASE > (0, 19, 9) or not overwrites


def _settings_that_differ(engine: Any, optimizer: Any, fix: str) -> Mapping[str, object]:
    """Settings in which this release computes something else than 0.20.3 does, which the fixes would change."""
    if fix == "reduce_ring" and RELEASE <= (0, 19, 6):
        splits_muon = RELEASE <= (0, 18, 7) and "muon" in type(optimizer.optimizer).__name__.lower()
        return {
            "ZeRO-1 with sums in another dtype, before DeepSpeed 0.19.9": optimizer.use_grad_accum_attribute,
            "Muon, before DeepSpeed 0.19": splits_muon,
        }
    if fix == "event_release" and RELEASE <= (0, 19, 9):
        return {
            "sequence parallelism, before DeepSpeed 0.20": engine.sequence_parallel_size > 1,
            "gradient_predivide_factor, before DeepSpeed 0.20": engine.gradient_predivide_factor() != 1,
        }
    return {}


if RELEASE <= (0, 19, 9):
    # An offloaded gradient that comes in two parts, as a stray's does, must add to the first and not replace it.
    @around(Stage2, "copy_grads_in_partition")
    def copy_grads_in_partition(stock: Stock, self: Any, param: Any, group_idx: int | None = None) -> None:
        group = [group_idx] * (RELEASE > (0, 19, 6))
        if self.ring_reduction is None or self._use_compact_grad_partition_buffer(group_idx):
            stock(self, param, *group)
        elif (param_id := self.get_param_id(param)) not in (copied := vars(self).setdefault("_copied", set())):
            copied.add(param_id)
            stock(self, param, *group)
        else:
            _copy_second_part(self, param, param_id)

    def _copy_second_part(self: Any, param: Any, param_id: int) -> None:
        group, start, place, numel = self.grad_position[param_id]
        accumulated = self.accumulated_grads_in_cpu.get(param_id)
        # With masters of low precision it is a view of the partition, which a step's last backward writes below.
        if accumulated is not None and not (
            self.low_precision_master_weights_and_grads and upstream_state.at_boundary(self)
        ):
            whole = accumulated.numel() == param.numel()  # cpu() waits for the first part's copy too
            accumulated.add_((param.grad if whole else param.grad[start : start + numel]).cpu())
        if not upstream_state.at_boundary(self):
            return
        earlier = self.single_partition_of_fp32_groups[group].grad[place : place + numel]
        param.grad[start : start + numel].add_(earlier.to(param.grad))
        self.set_norm_for_param_grad_in_gpu(param)
        self.update_offload_overflow_tracker_for_param_grad(param)
        self.async_inplace_copy_grad_to_fp32_buffer_from_gpu(param)

    @around(Stage2, "_release_ipg_buffers")
    def _release_ipg_buffers(stock: Stock, self: Any) -> None:
        vars(self).pop("_copied", None)
        stock(self)

    # A step's last backward forgets the running sum, so that of a further loss.backward() would replace it.
    @around(Stage2, "get_flat_partition")
    def get_flat_partition(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
        sums = {group: tensors for group, tensors in self.all_grad_tensors.items() if tensors is not None}
        vars(self).setdefault("_forgotten_sums", {}).update({} if self.use_grad_accum_attribute else sums)
        return stock(self, *args, **kwargs)

    @around(DeepSpeedEngine, "_backward_post_hook")
    def _backward_post_hook(stock: Stock, self: Any) -> None:
        if not self._running_engine_backward and isinstance(self.optimizer, Stage2):
            self.optimizer.all_grad_tensors.update(vars(self.optimizer).pop("_forgotten_sums", {}))
        stock(self)

    @around(Stage2, "step")
    def step(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
        vars(self).pop("_forgotten_sums", None)
        return stock(self, *args, **kwargs)

    # These releases keep no record of which ZeRO-3 sums have begun, so every batch goes to partition_grads.
    replace_global(upstream_state, "sums_begun", lambda optimizer: None)

    # They overwrite a partition all through a step's first backward, add to it later, and leave it if nothing comes.
    @around(Stage3, "partition_grads")
    def partition_grads(stock: Stock, self: Any, params: list[Any], partitions: list[torch.Tensor]) -> Any:
        if self.gradient_release is None:
            return stock(self, params, partitions)
        written, micro_step, buffers = vars(self).setdefault("_written", {}), self.micro_step_id, []
        try:
            for param, partition in zip(params, partitions, strict=True):
                self.micro_step_id = int(param.ds_id in written)
                buffers += stock(self, [param], [partition])
                written[param.ds_id] = not self.offload_optimizer or upstream_state.at_boundary(self)  # for the update
        finally:
            self.micro_step_id = micro_step
        return buffers

    @around(Stage3, "independent_gradient_partition_epilogue")
    def completing_the_sums(stock: Stock, self: Any) -> None:
        stock(self)
        if self.gradient_release is not None and upstream_state.at_boundary(self):
            written, device = vars(self).get("_written", {}), get_accelerator().current_device_name()
            for param in (param for group in self.fp16_groups for param in group if not written.get(param.ds_id)):
                (own,) = upstream_state.gradient_sums(self, [param.ds_id])
                self.partition_grads([param], [torch.zeros_like(own, device=device)])

    @around(Stage3, "_pre_step")
    @around(Stage3, "zero_grad")
    def restarting_the_sums(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
        vars(self).pop("_written", None)
        return stock(self, *args, **kwargs)

    def _order_gathers_after(self: Any, events: list[Event]) -> None:
        for event in events:
            getattr(self, mangled(Coordinator, "__allgather_stream")).wait_event(event)

    def _stop_synchronizing(self: Any, _: bool) -> None:
        self.config = self.config.model_copy(update={"synchronized": False})  # the step waits for the device anyway

    def _partition_dtype(self: Any, param: Any) -> Any:
        return self.dtype if RELEASE <= (0, 18, 7) else self.gradient_accumulation_dtype

    supply(Coordinator, "wait_for_external_allgather_dependencies", _order_gathers_after)
    supply(ThroughputTimer, "sync_current_stream", property(fset=_stop_synchronizing))
    supply(Stage3, "_grad_accumulation_dtype", _partition_dtype)

    # One cache for the whole class keeps every coordinator that has used it.
    _TO_RELEASE = mangled(Coordinator, "__params_to_release")
    # The cached function is under an NVTX range.
    _cached: Any = inspect.getclosurevars(getattr(Coordinator, _TO_RELEASE)).nonlocals.get("func")
    _to_release = _cached.__wrapped__
    _own_cache = functools.cached_property(lambda self: functools.cache(_to_release.__get__(self)))
    _own_cache.__set_name__(Coordinator, _TO_RELEASE)
    supply(Coordinator, _TO_RELEASE, _own_cache)

    @around(DeepSpeedEngine, "destroy")
    def destroy(stock: Stock, self: Any) -> None:
        if vars(self).get("_owned_by_its_model"):
            self._destroyed = True
            for name in ("module_forward_pre_hook", "module_forward_post_hook"):
                if handle := vars(self).get(name):
                    handle.remove()
        stock(self)


if RELEASE <= (0, 19, 6):
    # No compact partitions, and no events for copies to the host.
    supply(Stage2, "_gradient_reduction_buffer_dtype", lambda self: self.dtype)
    supply(Stage2, "_use_compact_grad_partition_buffer", lambda self, group: False)
    supply(Stage2, "_wait_for_offload_copies", lambda self: None)

    @around(DeepSpeedEngine, "__init__")
    def initialize(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        debug.module_names = WeakIdKeyDictionary(debug.module_names)  # these globals hold the newest model
        debug.param_names = WeakIdKeyDictionary(debug.param_names)


if RELEASE <= (0, 18, 7):
    replace_global(upstream_state, "at_boundary", lambda optimizer: optimizer.is_gradient_accumulation_boundary)
    replace_global(
        upstream_state,
        "mark_boundary",
        lambda own, is_last: setattr(own, "is_gradient_accumulation_boundary", is_last),
    )
    replace_global(upstream_state, "HOOKS_PER_BACKWARD", 0)
    supply(Stage2, "gradient_average", True)
    supply(Stage2, "_get_preflattened_grad_partition", lambda self, group: None)  # which nothing calls
    supply(Stage2, "finalize_gradient_accumulation_boundary", lambda self: None)
    supply(Coordinator, "release_backward_leftovers", lambda self: None)

    @around(Stage3, "backward_epilogue")
    def backward_epilogue(stock: Stock, self: Any) -> None:
        stock(self)
        self._get_param_coordinator().release_backward_leftovers()

    @around(GatheredParameters, "__enter__")
    def enter(stock: Stock, self: Any) -> None:
        stock(self)
        _count_context(self, 1)

    @around(GatheredParameters, "__exit__")
    def leave(stock: Stock, self: Any, *error: Any) -> None:
        _count_context(self, -1)
        stock(self, *error)

    def _count_context(context: Any, change: int) -> None:
        for param in context.params if context.enabled else ():
            setattr(param, upstream_state.CONTEXT_DEPTH, getattr(param, upstream_state.CONTEXT_DEPTH, 0) + change)
