"""Seams in DeepSpeed's ``runtime/engine.py``: attach each fix to the engines that it fits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.profiling.flops_profiler.profiler import FlopsProfiler
from deepspeed.runtime import engine
from deepspeed.runtime.engine import DeepSpeedEngine

from ..compat.closures import untie_closures
from ..compat.obstacles import obstacles, stands
from ..compat.repairs import check_repairs
from ..compat.uncaught_errors import explain_uncaught_errors
from ..fixes.budget.setup import (
    begin_budgeted_backward,
    begin_budgeted_forward,
    end_budgeted_step,
    release_budgeted_memory,
    set_up_budget,
)
from ..fixes.common import upstream_state
from ..fixes.common.coverage import check_coverage
from ..fixes.common.rank_check import check_ranks_agree, sign_in
from ..fixes.diagnostics.first_steps import note_forward
from ..fixes.guards.backward_hooks import discount_hooks, own_hooks, watch_inputs
from ..fixes.lifetime.ownership import (
    attach_ownership,
    destroy_once,
    retire_rivals,
    retire_zero3_predecessors,
    tether_output_hooks,
)
from ..fixes.offload import pinned
from ..fixes.offload.setup import set_up_offload
from ..fixes.repairs import backward_calls
from ..fixes.zero3.setup import begin_zero3_forward, set_up_zero3
from ..fixes.zero3.walks import modules_of
from ..fixes.zero12.setup import begin_zero12_forward, set_up_zero12
from ..seams import ANY, FREE, RELEASE, RING, Stock, installed, left_out


@ANY.around(DeepSpeedEngine, "_configure_zero_optimizer")
def _configure_zero_optimizer(stock: Stock, self: Any, optimizer: Any) -> Any:
    with _pinning_exactly():
        zero_optimizer = stock(self, optimizer)
    fix = "event_release" if self.zero_optimization_partition_weights() else "reduce_ring"
    if stands(self, fix):
        set_up = set_up_zero3 if fix == "event_release" else set_up_zero12
        set_up(self, zero_optimizer, obstacles(self, zero_optimizer, fix))
        set_up_offload(self, zero_optimizer, left_out().get("offload_update"))
        set_up_budget(self, zero_optimizer)
        if fix == "event_release" and self._config.zero_overlay.event_release:
            explain_uncaught_errors()
    return zero_optimizer


@contextlib.contextmanager
def _pinning_exactly() -> Iterator[None]:
    """The optimizers pin their buffers in the middle of their constructors, so for that long the method is ours."""
    accelerator = get_accelerator()
    stock = accelerator.pin_memory

    def pin_memory(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_ours = not (args or kwargs) and pinned.is_worth_pinning(tensor.nbytes)
        return pinned.pin(tensor) if is_ours else stock(tensor, *args, **kwargs)

    vars(accelerator)["pin_memory"] = pin_memory
    try:
        yield
    finally:
        vars(accelerator).pop("pin_memory", None)


@ANY.around(DeepSpeedEngine, "__init__")
def initialize(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    check_coverage(self)
    check_repairs()
    check_ranks_agree(self)
    if stands(self, "free_on_delete") and attach_ownership(self) and self.zero_optimization_partition_weights():
        for param in self.module.parameters():
            untie_closures(param)


@ANY.around(DeepSpeedEngine, "_configure_distributed_model")
def _configure_distributed_model(stock: Stock, self: Any, model: Any) -> None:
    sign_in()
    stock(self, model)


@FREE.around(DeepSpeedEngine, "_configure_optimizer")
def _configure_optimizer(stock: Stock, self: Any, client_optimizer: Any, model_parameters: Any) -> None:
    retire_zero3_predecessors(self)
    stock(self, client_optimizer, model_parameters)


@FREE.around(DeepSpeedEngine, "destroy")
def destroy(stock: Stock, self: Any) -> None:
    destroy_once(self, lambda: stock(self))


@FREE.around(DeepSpeedEngine, "_backward_prologue")
def _backward_prologue(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    retire_rivals(self)
    return stock(self, *args, **kwargs)


@(RING | RELEASE).around(DeepSpeedEngine, "forward")
def forward(stock: Stock, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    begin_budgeted_forward(self, args, kwargs)
    note_forward(self)
    begin_zero12_forward(self.optimizer)
    begin_zero3_forward(self)
    watch_inputs(self.optimizer, (args, kwargs))
    return stock(self, *args, **kwargs)


@(RING | RELEASE).around(FlopsProfiler, "start_profile")
def start_profile(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """The engine's forward calls it, and it hooks the forward of every module."""
    with own_hooks():
        return stock(*args, **kwargs)


@(RING | RELEASE).around(DeepSpeedEngine, "_backward_prologue")
def telling_the_budget(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    begin_budgeted_backward(self)
    return stock(self, *args, **kwargs)


@(RING | RELEASE).around(DeepSpeedEngine, "_take_model_step")
def _take_model_step(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    end_budgeted_step(self)


@(RING | RELEASE).around(DeepSpeedEngine, "destroy")
@(RING | RELEASE).around(DeepSpeedEngine, "empty_partition_cache")
@(RING | RELEASE).around(DeepSpeedEngine, "offload_states")
def handing_memory_back(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    release_budgeted_memory(self)
    return stock(self, *args, **kwargs)


@RELEASE.around(DeepSpeedEngine, "_forward_prologue")
@RELEASE.around(DeepSpeedEngine, "_forward_epilogue")
def with_a_quick_walk(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The walk is in the middle of each, so for that long the model's ``modules`` is ours."""
    model = self.module
    if torch.compiler.is_compiling() or not self.zero_optimization_partition_weights() or "modules" in vars(model):
        return stock(self, *args, **kwargs)
    vars(model)["modules"] = list(modules_of(model)).__iter__
    try:
        return stock(self, *args, **kwargs)
    finally:
        vars(model).pop("modules", None)


@ANY.around(engine, "register_output_backward_hooks")
def register_output_backward_hooks(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    manager = stock(*args, **kwargs)
    if isinstance(owner := getattr(manager.preprocess_per_tensor_fn, "__self__", None), DeepSpeedEngine):
        discount_hooks(len(manager.hook_handles))
        if ("event_release" if owner.zero_optimization_partition_weights() else "reduce_ring") in installed():
            backward_calls.begin_every_backward(owner, manager)
        tether_output_hooks(owner, manager)
    return manager


@(RING | RELEASE).around(DeepSpeedEngine, "backward")
def backward(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    discount_hooks(upstream_state.HOOKS_PER_BACKWARD)
    return stock(self, *args, **kwargs)


@FREE.around(DeepSpeedEngine, "_zero3_consolidated_16bit_state_dict")
def _zero3_state_dict(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    return _moved_out(stock(self, *args, **kwargs))


@FREE.around(DeepSpeedEngine, "_replace_module_consolidated_state_dict")
def _tensor_parallel_state_dict(stock: Stock, self: Any) -> Any:
    return _moved_out(stock(self))


def _moved_out(state_dict: Any) -> Any:
    """A recursive closure holds upstream's dict until the next collection."""
    if state_dict is None:
        return None
    moved = state_dict.copy()
    state_dict.clear()
    return moved
