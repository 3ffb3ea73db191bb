"""Seams in DeepSpeed's ``runtime/engine.py``: attach each fix to the engines that it fits."""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.utils import OutputBackwardHookManager

from ..seams import Stock, around
from .zero import upstream_state
from .zero.backward_calls import begin_every_backward
from .zero.engine_ownership import (
    attach_ownership,
    destroy_once,
    retire_rivals,
    retire_zero3_predecessors,
    tether_output_hooks,
)
from .zero.gather_setup import attach_gather_schedule
from .zero.hook_watch import discount_hooks
from .zero.rank_agreement import check_ranks_agree, sign_in
from .zero.ring_reduction import attach_ring_reduction


@around(DeepSpeedEngine, "_configure_zero_optimizer")
def _configure_zero_optimizer(stock: Stock, self: Any, optimizer: Any) -> Any:
    zero_optimizer = stock(self, optimizer)
    attach_ring_reduction(self, zero_optimizer)
    attach_gather_schedule(self, zero_optimizer)
    return zero_optimizer


@around(DeepSpeedEngine, "__init__")
def initialize(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    check_ranks_agree(self)
    attach_ownership(self)


@around(DeepSpeedEngine, "_configure_distributed_model")
def _configure_distributed_model(stock: Stock, self: Any, model: Any) -> None:
    sign_in()
    stock(self, model)


@around(DeepSpeedEngine, "_configure_optimizer")
def _configure_optimizer(stock: Stock, self: Any, client_optimizer: Any, model_parameters: Any) -> None:
    retire_zero3_predecessors(self)
    stock(self, client_optimizer, model_parameters)


@around(DeepSpeedEngine, "destroy")
def destroy(stock: Stock, self: Any) -> None:
    destroy_once(self, lambda: stock(self))


@around(DeepSpeedEngine, "_backward_prologue")
def _backward_prologue(stock: Stock, self: Any) -> None:
    retire_rivals(self)
    stock(self)


@around(DeepSpeedEngine, "backward")
def backward(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    discount_hooks(upstream_state.HOOKS_PER_BACKWARD)
    return stock(self, *args, **kwargs)


@around(OutputBackwardHookManager, "register_hooks_on_outputs")
def register_hooks_on_outputs(stock: Stock, self: Any, outputs: Any) -> None:
    stock(self, outputs)
    if isinstance(engine := getattr(self.preprocess_per_tensor_fn, "__self__", None), DeepSpeedEngine):
        discount_hooks(len(self.hook_handles))
        begin_every_backward(engine, self)
        tether_output_hooks(engine, self)


@around(DeepSpeedEngine, "_zero3_consolidated_16bit_state_dict")
def _zero3_state_dict(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    return _moved_out(stock(self, *args, **kwargs))


@around(DeepSpeedEngine, "_replace_module_consolidated_state_dict")
def _tensor_parallel_state_dict(stock: Stock, self: Any) -> Any:
    return _moved_out(stock(self))


def _moved_out(state_dict: Any) -> Any:
    """A recursive closure holds upstream's dict until the next collection."""
    if state_dict is None:
        return None
    moved = state_dict.copy()
    state_dict.clear()
    return moved
