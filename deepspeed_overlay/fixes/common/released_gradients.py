# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gives a gradient to a ZeRO-3 weight that may be released."""

from typing import Any

import torch

from . import torch_private


def set_gradient(param: Any, gradient: torch.Tensor | None = None) -> None:
    """Zeros by default. torch wants a gradient to have its weight's present shape."""
    with torch_private.without_subclasses():
        data = param.data
        gradient = data.new_zeros(param.ds_shape) if gradient is None else gradient
        param.data = gradient
        param.grad = gradient
        param.data = data
