# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Backward nodes that take the place of those by which a ZeRO-3 graph would keep its model.

Where an engine keeps DeepSpeed's own module hooks, DeepSpeed makes two node classes per module. They hold the module,
so every graph does, and they are never replaced, so a second engine runs backward on the first one's coordinator.
torch's nodes for the backward hook of a leaf module hold the module too. These make the same calls, and hold nothing.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import BackwardHook

from ..common.backward_marks import mark
from ..common.torch_private import take_backward_hook
from ..guards.backward_hooks import own_hooks
from .weak_links import Tether


class _Marks:
    """The identity nodes around one module, which call DeepSpeed's own gathers in backward."""

    def __init__(self, offload: Any, module: Any) -> None:
        self._offload = offload
        self._module = module
        self._at_output = Tether(self, self._output_reached)
        self._at_input = Tether(self, self._input_done)

    def mark_output(self, tensor: torch.Tensor) -> Any:
        return mark(tensor, self._at_output)

    def mark_input(self, tensor: torch.Tensor) -> Any:
        self._module.ds_grads_remaining += tensor.requires_grad
        return mark(tensor, self._at_input)

    def _output_reached(self) -> None:
        self._offload.pre_sub_module_backward_function(self._module)

    def _input_done(self) -> None:
        self._module.ds_grads_remaining -= 1
        if self._module.ds_grads_remaining == 0:
            self._offload.post_sub_module_backward_function(self._module)


class _LeafHook:
    """A leaf module's full backward hook, whose nodes refer weakly to the optimizer and not at all to the module."""

    def __init__(self, optimizer: Any, hook: Callable[..., None]) -> None:
        self._hook = Tether(optimizer, hook)
        self._calls: list[BackwardHook] = []

    @torch.compiler.disable
    def before_forward(self, _: Any, args: Any) -> Any:
        self._calls.append(BackwardHook(None, [self._hook], []))
        with own_hooks():
            return self._calls[-1].setup_input_hook(args)

    @torch.compiler.disable
    def after_forward(self, _: Any, __: Any, output: Any) -> Any:
        with own_hooks():  # there is no call if an earlier hook has raised
            return self._calls.pop().setup_output_hook(output) if self._calls else None


def tether_leaf_hooks(optimizer: Any) -> None:
    for module in getattr(optimizer, "leaf_parameters", ()):
        for stock_hook in filter(None, [take_backward_hook(module, h) for h in optimizer._leaf_module_hooks]):
            hook = _LeafHook(optimizer, stock_hook)
            optimizer._leaf_module_hooks += [
                module.register_forward_pre_hook(hook.before_forward),
                module.register_forward_hook(hook.after_forward, always_call=True),
            ]


def replace_stock_marks(offload: Any) -> None:
    """Where the engine has our module hooks, the old classes only have to go."""
    for module in offload.module.modules():
        if hasattr(vars(module).get("pre_bwd_fn"), "offload"):  # another engine has put its own there
            continue
        if offload.param_coordinator.module_hooks is None:
            marks = _Marks(offload, module)
            module.pre_bwd_fn = types.SimpleNamespace(apply=torch.compiler.disable(marks.mark_output), offload=offload)
            module.post_bwd_fn = types.SimpleNamespace(apply=torch.compiler.disable(marks.mark_input))
        else:
            vars(module).pop("pre_bwd_fn", None)
            vars(module).pop("post_bwd_fn", None)


def remove_stock_marks(offload: Any) -> None:
    for module in offload.module.modules():
        if getattr(vars(module).get("pre_bwd_fn"), "offload", None) is offload:
            del module.pre_bwd_fn, module.post_bwd_fn
