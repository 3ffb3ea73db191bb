# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Backward nodes for the ZeRO-3 engines that keep DeepSpeed's own module hooks.

DeepSpeed makes two node classes per module. They hold the module, so every graph does, and they are never replaced, so
a second engine runs backward on the first one's coordinator. These make the same calls, and hold nothing.
"""

import types
from typing import Any

import torch

from ..common.backward_marks import mark
from .weak_links import Tether


class _Marks:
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


def replace_stock_marks(offload: Any) -> None:
    """Where the engine has a gather schedule, the old classes only have to go."""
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
