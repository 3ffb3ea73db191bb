# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Works on all of an update's gradients in a few kernels, and without DeepSpeed's temporary copies."""

from collections.abc import Sequence

import torch

from . import torch_private

_MOST_NUMEL = 2**31 - 1  # that the batched kernels can index (pytorch#156261)


def norms_of(gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """DeepSpeed would copy each gradient to fp64 for its norm."""
    if not _fit_batched_kernels(gradients):
        return [torch.linalg.vector_norm(gradient, dtype=torch.float64) for gradient in gradients]
    return list(torch_private.norm_of_each(list(gradients), 2, dtype=torch.float64))


def flatten_like(master: torch.Tensor, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    """The gradient of flat master weights. DeepSpeed would flatten it in one copy, and widen it in another."""
    flat, parts = torch.empty_like(master), [gradient.reshape(-1) for gradient in gradients]
    places = list(flat.split([part.numel() for part in parts]))
    if _fit_batched_kernels(parts):
        torch_private.copy_each(places, parts)
    else:
        for place, part in zip(places, parts, strict=True):
            place.copy_(part)
    return flat


def _fit_batched_kernels(gradients: Sequence[torch.Tensor]) -> bool:
    """Those kernels take their inputs to be of one dtype."""
    dtypes = {gradient.dtype for gradient in gradients}
    return len(dtypes) == 1 and all(gradient.numel() <= _MOST_NUMEL for gradient in gradients)
