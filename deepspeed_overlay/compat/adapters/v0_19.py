"""DeepSpeed 0.19: sums that a further gradient replaces, and globals that keep a model."""

import functools
import inspect
import weakref
from typing import Any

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

from ...fixes.common import upstream_state
from ...fixes.common.streams import Event, current_stream
from ...fixes.repairs import backward_calls
from ...seams import FREE, RELEASE, RING, Stock, mangled

# All stages

_EITHER = RING | RELEASE
_EITHER.up_to("0.19.4").replace(upstream_state, "at_boundary", lambda own: own.is_gradient_accumulation_boundary)
_EITHER.up_to("0.19.4").replace(
    upstream_state, "mark_boundary", lambda own, is_last: setattr(own, "is_gradient_accumulation_boundary", is_last)
)
_EITHER.up_to("0.19.5").replace(upstream_state, "HOOKS_PER_BACKWARD", 0)


class _NamesOfWeights:
    """The engine's own table. ``Module.to`` refuses a quantized weight to which there is a weak reference."""

    def __init__(self, engine: Any) -> None:
        self._engine = weakref.ref(engine)

    def __contains__(self, param: Any) -> bool:
        return param in getattr(self._engine(), "param_names", ())

    def __getitem__(self, param: Any) -> Any:
        return getattr(self._engine(), "param_names", {})[param]


@FREE.up_to("0.19.6").around(DeepSpeedEngine, "__init__")
def with_weak_names(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    debug.module_names = WeakIdKeyDictionary(debug.module_names)  # these globals hold the newest model
    debug.param_names = _NamesOfWeights(self)


@FREE.up_to("0.19.9").around(DeepSpeedEngine, "destroy")
def leaving_no_hook(stock: Stock, self: Any) -> None:
    if vars(self).get("_owned_by_its_model"):
        self._destroyed = True
        for name in ("module_forward_pre_hook", "module_forward_post_hook"):
            if handle := vars(self).get(name):
                handle.remove()
    stock(self)


# ZeRO-1/2


def _stop_synchronizing(self: Any, _: bool) -> None:
    self.config = self.config.model_copy(update={"synchronized": False})  # the step waits for the device anyway


RING.up_to("0.19.1").move(Stage2, "_get_preflattened_grad_partition", None)
RING.up_to("0.19.3").move(Stage2, "finalize_gradient_accumulation_boundary", None)
RING.up_to("0.19.5").supply(Stage2, "gradient_average", True)
RING.up_to("0.19.7").supply(Stage2, "_gradient_reduction_buffer_dtype", lambda self: self.dtype)
RING.up_to("0.19.7").supply(Stage2, "_use_compact_grad_partition_buffer", lambda self, group: False)
RING.up_to("0.19.7").supply(Stage2, "_wait_for_offload_copies", lambda self: None)
RING.up_to("0.19.9").supply(ThroughputTimer, "sync_current_stream", property(fset=_stop_synchronizing))


@RING.up_to("0.19.7").around(Stage2, "copy_grads_in_partition")
def with_no_group(stock: Stock, self: Any, param: Any, group_idx: int | None = None) -> None:
    stock(self, param)


@RING.up_to("0.19.9").around(Stage2, "copy_grads_in_partition")
def in_parts(stock: Stock, self: Any, param: Any, group_idx: int | None = None) -> None:
    """An offloaded gradient that comes in two parts, as a stray's does, must add to the first and not replace it."""
    if self.ring_reduction is None or self._use_compact_grad_partition_buffer(group_idx):
        stock(self, param, group_idx)
    elif (param_id := self.get_param_id(param)) not in (copied := vars(self).setdefault("_copied", set())):
        copied.add(param_id)
        stock(self, param, group_idx)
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


@RING.up_to("0.19.9").around(Stage2, "_release_ipg_buffers")
def ending_the_parts(stock: Stock, self: Any) -> None:
    vars(self).pop("_copied", None)
    stock(self)


# A step's last backward forgets the running sum, so that of a further loss.backward() would replace it.
_FORGETS_SUMS = RING.up_to("0.19.9", since="0.18.3")


@_FORGETS_SUMS.around(Stage2, "get_flat_partition")
def keeping_the_sums(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    sums = {group: tensors for group, tensors in self.all_grad_tensors.items() if tensors is not None}
    vars(self).setdefault("_forgotten_sums", {}).update({} if self.use_grad_accum_attribute else sums)
    return stock(self, *args, **kwargs)


@_FORGETS_SUMS.around(DeepSpeedEngine, "_backward_post_hook")
def recalling_the_sums(stock: Stock, self: Any) -> None:
    if not self._running_engine_backward and isinstance(self.optimizer, Stage2):
        self.optimizer.all_grad_tensors.update(vars(self.optimizer).pop("_forgotten_sums", {}))
    stock(self)


@_FORGETS_SUMS.around(Stage2, "step")
def dropping_the_sums(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    vars(self).pop("_forgotten_sums", None)
    return stock(self, *args, **kwargs)


@RING.up_to("0.19.9").around(backward_calls, "begin_every_backward")
def unless_offloaded(stock: Stock, engine: Any, manager: Any) -> None:
    """There a second ``loss.backward()`` in a step's first micro-batch would replace the first one's gradients."""
    if isinstance(engine.optimizer, Stage3) or not engine.zero_use_cpu_optimizer():
        stock(engine, manager)


# ZeRO-3


@RELEASE.up_to("0.19.9").around(backward_calls, "begin_every_backward")
def unless_stock_gathers(stock: Stock, engine: Any, manager: Any) -> None:
    """As ``unless_offloaded``."""
    if not isinstance(engine.optimizer, Stage3) or engine.optimizer.gradient_release is not None:
        stock(engine, manager)


def _order_gathers_after(self: Any, events: list[Event]) -> None:
    for event in events:
        getattr(self, mangled(Coordinator, "__allgather_stream")).wait_event(event)


RELEASE.up_to("0.19.1").supply(Stage3, "_grad_accumulation_dtype", lambda self, param: self.dtype)
RELEASE.up_to("0.19.9").supply(Stage3, "_grad_accumulation_dtype", lambda self, _: self.gradient_accumulation_dtype)
RELEASE.up_to("0.19.9").supply(Coordinator, "wait_for_external_allgather_dependencies", _order_gathers_after)
RELEASE.up_to("0.19.2").supply(Coordinator, "release_backward_leftovers", lambda self: None)


@RELEASE.up_to("0.19.2").around(Stage3, "backward_epilogue")
def releasing_leftovers(stock: Stock, self: Any) -> None:
    stock(self)
    self._get_param_coordinator().release_backward_leftovers()


@RELEASE.up_to("0.19.3").around(GatheredParameters, "__enter__")
def enter(stock: Stock, self: Any) -> None:
    stock(self)
    _count_context(self, 1)


@RELEASE.up_to("0.19.3").around(GatheredParameters, "__exit__")
def leave(stock: Stock, self: Any, *error: Any) -> None:
    _count_context(self, -1)
    stock(self, *error)


def _count_context(context: Any, change: int) -> None:
    for param in context.params if context.enabled else ():
        setattr(param, upstream_state.CONTEXT_DEPTH, getattr(param, upstream_state.CONTEXT_DEPTH, 0) + change)


# These releases keep no record of which sums have begun, so every batch goes to partition_grads. It overwrites a
# partition all through a step's first backward, adds to it later, and leaves it if nothing comes.
_OVERWRITES = RELEASE.up_to("0.19.9")
_OVERWRITES.replace(upstream_state, "sums_begun", lambda optimizer: None)


@_OVERWRITES.around(Stage3, "partition_grads")
def adding_after_the_first(stock: Stock, self: Any, params: list[Any], partitions: list[torch.Tensor]) -> Any:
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


@_OVERWRITES.around(Stage3, "independent_gradient_partition_epilogue")
def completing_the_sums(stock: Stock, self: Any) -> None:
    stock(self)
    if self.gradient_release is not None and upstream_state.at_boundary(self):
        written, device = vars(self).get("_written", {}), get_accelerator().current_device_name()
        for param in (param for group in self.fp16_groups for param in group if not written.get(param.ds_id)):
            (own,) = upstream_state.gradient_sums(self, [param.ds_id])
            self.partition_grads([param], [torch.zeros_like(own, device=device)])
        if self.reduce_and_partition_stream is not None:  # where the step looks for an overflow
            self.reduce_and_partition_stream.wait_stream(current_stream())


@_OVERWRITES.around(Stage3, "_pre_step")
@_OVERWRITES.around(Stage3, "zero_grad")
def restarting_the_sums(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    vars(self).pop("_written", None)
    return stock(self, *args, **kwargs)


def _cached_per_coordinator(in_nvtx_range: Stock) -> object:
    """One cache for the whole class keeps every coordinator that has used it."""
    function = inspect.getclosurevars(in_nvtx_range).nonlocals["func"].__wrapped__
    own_cache = functools.cached_property(lambda self: functools.cache(function.__get__(self)))
    own_cache.__set_name__(Coordinator, mangled(Coordinator, "__params_to_release"))
    return own_cache


FREE.up_to("0.19.9").derive(Coordinator, "__params_to_release", _cached_per_coordinator)
