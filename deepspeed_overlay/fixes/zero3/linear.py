# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-3's linear function for the usual case: a weight that our hooks gather, and no autocast.

DeepSpeed replaces torch's linear function so that autograd saves the weight itself, and no view that would hold its
memory. Ours does the same in less host time. On two ranks it launches DeepSpeed's kernels, for stock's bits. On more
it launches torch's, and steps aside altogether where no graph keeps what is saved, as under checkpointing.

Note [No node after a linear layer]
    The identity node after a module sums the gradients from outside it apart from those of any other holder of the
    output. ``nn.Linear`` gives its output to nobody else, so there the sum is the same without that node, and the
    product's own node can say that backward has reached the module.

Note [Save first]
    Checkpointing stops recomputing at the last tensor that is saved. torch's own product saves before it runs, and a
    custom function afterwards, so a block that ends in a linear layer would run that layer for nothing. A weight at
    which a recomputation has stopped saves first from then on. The others are spared the extra node.

Note [Frozen in between]
    A script may freeze or unfreeze a weight between a forward and its backward, as GANs do. A recomputation must still
    save the tensors that its forward saved, and which ones torch's linear function saves depends on ``requires_grad``.
    So a weight remembers that flag, and a recomputation gets the flag from the time when the running node was made.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..common import torch_private
from .saved_views import gathered_for_one_node, is_released

_Gradients = tuple[torch.Tensor | None, ...]

_MOST_FLAG_CHANGES = 64  # that a weight remembers, and so between a forward and its backward


class _LeanLinear(torch.autograd.Function):
    """A linear layer whose backward reads the weight as it is gathered then."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        keeps_stock_bits: bool = True,
        saves_x: bool = True,
    ) -> torch.Tensor:
        # The weight is saved as itself, so that it follows its gathers. The bias is saved only because DeepSpeed's
        # function saves it, and that function may have run the forward which this one recomputes.
        ctx.save_for_backward(x if saves_x else None, weight, bias)
        ctx.reached = None
        if not keeps_stock_bits:
            return torch_private.linear(x, weight, bias).detach()  # autograd would refuse edits of a view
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
    """The ``apply`` of DeepSpeed's function. For our weights it skips the detour that only torch.func needs."""
    keeps_stock_bits = None if kwargs else getattr(args[1], "ds_keeps_stock_bits", None)
    if keeps_stock_bits is None or torch_private.functorch_is_active():
        return _APPLY.__get__(None, function)(*args, **kwargs)
    if function.__base__ is not torch.autograd.Function:
        return super(torch.autograd.Function, function).apply(*args)
    x, weight, *bias = args
    if torch_private.autocast_is_on() or weight.dim() != 2 or type(x) is not torch.Tensor or x.dim() < 2:
        return _apply_deepspeeds(function, args, keeps_stock_bits)
    if not keeps_stock_bits and not torch.is_grad_enabled():
        return torch_private.linear(*args)
    if not keeps_stock_bits and torch_private.is_checkpointing():
        return torch_private.linear(x, _as_in_forward(weight), _as_in_forward(bias[0]) if bias else None)
    operands = x, weight, bias[0] if bias else None
    if "ds_saves_first" in vars(weight) and torch_private.only_saves_tensors():  # Note [Save first]
        _save_only(*operands)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):  # not a second time
            return lean_linear(*operands)
    try:
        # A recomputation must save as much as its forward did, and the script may unfreeze the weight between them.
        return lean_linear(*operands, keeps_stock_bits, weight.requires_grad or torch_private.may_have_saving_hooks())
    except torch_private.StopRecomputing:
        weight.ds_saves_first = True
        raise


def _apply_deepspeeds(function: Any, args: Sequence[Any], keeps_stock_bits: bool) -> Any:
    if keeps_stock_bits:
        return super(torch.autograd.Function, function).apply(*args)
    output = super(torch.autograd.Function, _with_our_gather(function)).apply(*args)
    if output.grad_fn is not None:
        output.grad_fn.weight = args[1]
    return output


@functools.cache
def _with_our_gather(function: Any) -> Any:
    """Where no hook has gathered the weight, DeepSpeed's backward would do so without a word to the other ranks."""

    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        with gathered_for_one_node(ctx.weight):
            return function.backward(ctx, *gradients)

    return type(function)(function.__name__, (function,), {"backward": staticmethod(backward)})


def _as_in_forward(param: Any) -> Any:
    """See Note [Frozen in between]."""
    if param is None:
        return None
    history = vars(param).get("ds_requires_grad_from")  # pairs of a node's number and the flag from that node on
    if history is not None and len(history) == 1 and history[0][1] is param.requires_grad:
        return param
    if history is None or not torch_private.only_saves_tensors():
        history = vars(param).setdefault("ds_requires_grad_from", deque(maxlen=_MOST_FLAG_CHANGES))
        if not history or history[-1][1] is not param.requires_grad:
            history.append((torch_private.next_node_number(), param.requires_grad))
        return param
    node = torch_private.running_node()
    earlier = (flag for first, flag in reversed(history) if node is None or first <= torch_private.node_number(node))
    return param.detach().requires_grad_(next(earlier, history[0][1]))


# torch.compile fails on these, and skips torch's own apply too.
torch_private.keep_from_compiler(apply_linear)
torch_private.keep_from_compiler(_apply_deepspeeds)
torch_private.keep_from_compiler(_as_in_forward)


def is_plain_linear(module: Any) -> bool:
    """Whether ``module`` runs torch's own linear forward, and no hook but ours sees the output or its node."""
    if not isinstance(module, torch.nn.Linear) or "forward" in vars(module):
        return False
    if torch_private.count_hooks_after(module) > 1:
        return False
    return getattr(type(module).forward, "__globals__", None) is vars(torch.nn.modules.linear)


def call_back_from_linear(output: torch.Tensor, callback: Callable[[], None]) -> bool:
    """Has the node that made ``output`` call back, if it is ours. See Note [No node after a linear layer]."""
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
        None,
    )


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])  # a batched backward has no flatten()
