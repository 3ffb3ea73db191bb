# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Shortens the ZeRO-3 update, which nothing overlaps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..common.batched import flatten_like, norms_of
from ..common.c10d import size_of

_WIDENED = (torch.bfloat16, torch.float16, torch.float32)
_DEVICES = ("cuda", "cpu")  # others may have no fp64


def with_the_same_norm(optimizer: Any, gradients: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """One small tensor in place of ``gradients``, on which DeepSpeed would spend two kernels each.

    The sum gets another order, which shows in the last digits of the fp64 norm that DeepSpeed logs. So two ranks,
    whose gradients have stock's bits, keep stock's order. So does a rank that counts only its model-parallel weights.
    """
    usual = all(gradient.dtype in _WIDENED and gradient.device.type in _DEVICES for gradient in gradients)
    if not (gradients and usual) or optimizer.model_parallel_rank != 0 or size_of(optimizer.dp_process_group) <= 2:
        return gradients
    return [torch.stack(norms_of(gradients))]


def flattener_for(optimizer: Any, sub_group: int) -> Callable[[Sequence[torch.Tensor]], torch.Tensor]:
    """The function that flattens this sub-group's gradients. With short batches, its copies set the step's peak."""
    master, gradients = optimizer.fp32_partitioned_groups_flat[sub_group], optimizer.averaged_gradients[sub_group]
    return optimizer.flatten if gradients[0].dtype is master.dtype else functools.partial(flatten_like, master)
