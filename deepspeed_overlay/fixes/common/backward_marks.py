# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Identity nodes that call back when backward passes them."""

from collections.abc import Callable
from typing import Any

import torch

from .torch_private import functorch_is_active


class _OnBackward(torch.autograd.Function):
    """The identity, which calls back when backward passes it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor, callback: Callable[[], None] | None) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.callback = inputs[1]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if ctx.callback is not None:
            ctx.callback()
        return gradients[0], None


# Function.apply inspects the signature on every call, which only torch.func's transforms need.
_apply_directly = super(torch.autograd.Function, _OnBackward).apply


def mark(tensor: torch.Tensor, callback: Callable[[], None] | None) -> Any:
    if functorch_is_active():
        return _OnBackward.apply(tensor, callback)
    if tensor.requires_grad and torch.is_grad_enabled():
        return _apply_directly(tensor, callback)
    return tensor.detach()
