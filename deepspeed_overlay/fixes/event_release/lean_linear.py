# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-3's linear function for the usual case: a weight that the schedule gathers, and no autocast.

It launches the kernels that DeepSpeed's own function would, so the bits are the same, in less host time.

Note [No mark after a linear layer]
    The identity node after a module sums the gradients from outside it apart from those of any other holder of the
    output. ``nn.Linear`` gives its output to nobody else, so there the sum is the same without that node, and the
    product's own node can say that backward has reached the module.

Note [Save first]
    Checkpointing stops recomputing at the last tensor that is saved. torch's own product saves before it runs, and a
    custom function afterwards, so a block that ends in a linear layer would run that layer for nothing. A weight at
    which a recomputation has stopped saves first from then on. The others are spared the extra node.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..common import torch_private
from .saved_views import gathered_for_one_node, is_released, is_scheduled

_Gradients = tuple[torch.Tensor | None, ...]


class _LeanLinear(torch.autograd.Function):
    """A linear layer whose backward reads the weight as it is gathered then."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, saves_x: bool = True
    ) -> torch.Tensor:
        # The weight as itself, so that it follows its gathers. The bias only because DeepSpeed's function saves it,
        # which may have run the forward that this recomputes.
        ctx.save_for_backward(x if saves_x else None, weight, bias)
        ctx.reached = None
        if bias is None:
            return x.matmul(weight.t())
        return bias.addmm(x, weight.t()) if x.dim() == 2 else x.matmul(weight.t()).add_(bias)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if ctx.reached is not None:
            ctx.reached()
        x, weight, _ = ctx.saved_tensors
        if not is_released(weight) and not torch_private.autocast_is_on():
            return _gradients(gradients[0], x, weight, ctx.needs_input_grad)
        with gathered_for_one_node(weight), torch.autocast(weight.device.type, enabled=False):  # as in forward
            return _gradients(gradients[0], x, weight, ctx.needs_input_grad)


class _SaveOnly(torch.autograd.Function):
    """Saves what ``_LeanLinear`` would, and under the same conditions. Its node is thrown away."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x, weight, bias)
        return x.detach()


lean_linear = super(torch.autograd.Function, _LeanLinear).apply
_save_only = super(torch.autograd.Function, _SaveOnly).apply
_Node = torch_private.node_class_of(_LeanLinear)
_APPLY = vars(torch.autograd.Function)["apply"]  # a class method, of Python or of C


def apply_linear(function: Any, *args: Any, **kwargs: Any) -> Any:
    """The ``apply`` of DeepSpeed's function. For a scheduled weight it skips the detour that only torch.func needs."""
    if kwargs or not is_scheduled(args[1]) or torch_private.functorch_is_active():
        return _APPLY.__get__(None, function)(*args, **kwargs)
    x, weight, *bias = args
    usual = weight.dim() == 2 and type(x) is torch.Tensor and x.dim() > 1
    if not usual or function.__base__ is not torch.autograd.Function or torch_private.autocast_is_on():
        return super(torch.autograd.Function, function).apply(*args)
    operands = x, weight, bias[0] if bias else None
    if "ds_saves_first" in vars(weight) and torch_private.only_saves_tensors():  # Note [Save first]
        _save_only(*operands)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):  # not a second time
            return lean_linear(*operands)
    try:
        # A recomputation must save as much as its forward did, and the script may unfreeze the weight between them.
        return lean_linear(*operands, weight.requires_grad or torch_private.may_have_saving_hooks())
    except torch_private.StopRecomputing:
        weight.ds_saves_first = True
        raise


torch_private.keep_from_compiler(apply_linear)  # torch.compile fails on it, and skips torch's own too


def is_plain_linear(module: Any) -> bool:
    """Whether ``module`` runs torch's own linear forward, and no hook but ours sees the output or its node."""
    if not isinstance(module, torch.nn.Linear) or "forward" in vars(module):
        return False
    if torch_private.count_hooks_after(module) > 1:
        return False
    return getattr(type(module).forward, "__globals__", None) is vars(torch.nn.modules.linear)


def call_back_from_linear(output: torch.Tensor, callback: Callable[[], None]) -> bool:
    """Has the node that made ``output`` call back, if it is ours. See Note [No mark after a linear layer]."""
    node: Any = output.grad_fn
    if type(node) is not _Node:
        return False
    node.reached = callback
    return True


def _gradients(gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, needed: Sequence[bool]) -> _Gradients:
    of_x, of_weight, of_bias, *_ = needed
    return (
        gradient.matmul(weight) if of_x else None,
        _rows(gradient).t().mm(_rows(x)) if of_weight else None,
        gradient.sum(tuple(range(gradient.dim() - 1))) if of_bias else None,
        None,
    )


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])  # a batched backward has no flatten()
