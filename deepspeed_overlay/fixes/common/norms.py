# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The norms of many gradients in a few kernels. DeepSpeed would copy each gradient to fp64 for its norm."""

from collections.abc import Sequence

import torch

from . import torch_private

_MOST_NUMEL = 2**31 - 1  # that the batched kernels can index (pytorch#156261)


def norms_of(gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if not gradients or any(gradient.numel() > _MOST_NUMEL for gradient in gradients):
        return [torch.linalg.vector_norm(gradient, dtype=torch.float64) for gradient in gradients]
    return list(torch_private.norm_of_each(list(gradients), 2, dtype=torch.float64))
