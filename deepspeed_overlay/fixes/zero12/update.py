# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Spares the ZeRO-1/2 update its copies of the gradients. No collective can run until that update has ended."""

from collections.abc import Sequence
from typing import Any

import torch

from ..common.batched import flatten_like, norms_of


def norms_in_place_of(gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Padding stays, to be known by its mark."""
    pairs = zip(gradients, norms_of(gradients), strict=True)
    return [gradient if getattr(gradient, "_zero_padding", False) else norm for gradient, norm in pairs]


def overflowed(optimizer: Any) -> torch.Tensor:
    """As DeepSpeed's own answer, which takes several kernels for each weight."""
    groups = (optimizer.averaged_gradients[group] for group in range(len(optimizer.bit16_groups)))
    norms = norms_of([gradient for group in groups for gradient in group if gradient is not None])
    return ~torch.stack(norms).isfinite().all().view(1)


def flat_master_gradient(optimizer: Any, group: int) -> torch.Tensor:
    return flatten_like(optimizer.single_partition_of_fp32_groups[group], optimizer.averaged_gradients[group])
