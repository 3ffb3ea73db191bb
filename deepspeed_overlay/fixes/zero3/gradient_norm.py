# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Shortens the ZeRO-3 update, which nothing overlaps."""

from collections.abc import Sequence
from typing import Any

import torch

from ..common.c10d import size_of
from ..common.norms import norms_of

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
