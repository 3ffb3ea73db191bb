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
from deepspeed.runtime.zero.stage_1_and_2 import IPGBucket
from deepspeed.utils import debug
from deepspeed.utils.timer import ThroughputTimer
from torch.utils.weak import WeakIdKeyDictionary

from ..fixes.common import upstream_state
from ..fixes.common.streams import Event, record_event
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
            "Muon on more than 8 ranks, before DeepSpeed 0.19": splits_muon and engine.dp_world_size > 8,
        }
    if fix == "event_release" and RELEASE <= (0, 19, 9):
        return {
            "sequence parallelism, before DeepSpeed 0.20": engine.sequence_parallel_size > 1,
            "gradient_predivide_factor, before DeepSpeed 0.20": engine.gradient_predivide_factor() != 1,
        }
    return {}


if RELEASE <= (0, 19, 9):
    # No events lead from a bucket's producers to its reduction, except with offload in 0.19.9.
    supply(Stage2, "_gradient_stream_safety_enabled", lambda self: False)

    @around(Stage2, "reduce_independent_p_g_buckets_and_remove_grads")
    def add_to_bucket(stock: Stock, self: Any, param: Any, i: int) -> None:
        if self.ring_reduction is None:
            stock(self, param, i)
            return
        gradient, stream = self.get_gradient_for_reduction(param), get_accelerator().current_stream()
        if gradient is None or gradient.numel() == 0:
            return
        if RELEASE <= (0, 19, 6) and self.cpu_offload and param.numel() > self.reduce_bucket_size:
            gradient.data = gradient.detach().clone(memory_format=torch.contiguous_format)  # it is reduced in place
        gradient.record_stream(stream)
        stock(self, param, i)
        vars(self.ipg_buckets[self.get_param_comm_dtype(param)]).setdefault("produced", {})[stream] = record_event(
            stream
        )

    @around(Stage2, "reduce_ipg_grads")
    def reduce_ipg_grads(stock: Stock, self: Any, comm_dtype: torch.dtype | None = None) -> None:
        if self.ring_reduction is not None:
            for bucket in self.ipg_buckets.values() if comm_dtype is None else [self.ipg_buckets[comm_dtype]]:
                for produced in vars(bucket).pop("produced", {}).values():
                    self.reduction_stream.wait_event(produced)
                for gradient in bucket.grads:
                    gradient.record_stream(self.reduction_stream)
        stock(self, comm_dtype)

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

    # All through a step's first backward, a ZeRO-3 gradient overwrites its partition. It may come in several pieces.
    @around(Stage3, "partition_grads")
    def partition_grads(stock: Stock, self: Any, params: list[Any], partitions: list[torch.Tensor]) -> Any:
        if self.gradient_release is None or self.micro_step_id:
            return stock(self, params, partitions)
        written, buffers = vars(self).setdefault("_written", set()), []
        try:
            for param, partition in zip(params, partitions, strict=True):
                self.micro_step_id = int(param.ds_id in written)
                buffers += stock(self, [param], [partition])
                written.add(param.ds_id)
        finally:
            self.micro_step_id = 0
        return buffers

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
    # No compact partitions, and no events for buffers or for copies to the host.
    supply(IPGBucket, "reuse_events", {})
    supply(Stage2, "_gradient_reduction_buffer_dtype", lambda self: self.dtype)
    supply(Stage2, "_get_param_group_idx", lambda self, param: 0)
    supply(Stage2, "_use_compact_grad_partition_buffer", lambda self, group: False)
    supply(Stage2, "_wait_for_offload_copies", lambda self: None)  # all are on the reduction stream

    @around(DeepSpeedEngine, "__init__")
    def initialize(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        debug.module_names = WeakIdKeyDictionary(debug.module_names)  # these globals hold the newest model
        debug.param_names = WeakIdKeyDictionary(debug.param_names)

    # An expert's owner is looked for among all the ranks, and not in the group that its gradient was reduced in.
    @around(Stage2, "allreduce_and_copy")
    def allreduce_and_copy(stock: Stock, self: Any, *args: Any, process_group: Any = None, **kwargs: Any) -> None:
        all_ranks = self.dp_process_group
        self.dp_process_group = process_group or all_ranks
        try:
            stock(self, *args, process_group=process_group, **kwargs)
        finally:
            self.dp_process_group = all_ranks

    @around(Stage2, "copy_grads_in_partition")
    def copy_grads_in_partition(stock: Stock, self: Any, param: Any, group_idx: int | None = None) -> None:
        stock(self, param)


if RELEASE <= (0, 18, 7):
    replace_global(upstream_state, "at_boundary", lambda optimizer: optimizer.is_gradient_accumulation_boundary)
    replace_global(upstream_state, "HOOKS_PER_BACKWARD", 0)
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
