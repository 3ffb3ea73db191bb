# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""DeepSpeed's arithmetic on either side of a ZeRO-1/2 sum, operation for operation, since the bits depend on it."""

from typing import Any

import torch
from deepspeed import comm as dist

from ..common import torch_private
from .buckets import predivides


class Averaging:
    """The factors by which one optimizer scales a gradient before the sum over ranks, and after it."""

    def __init__(self, optimizer: Any) -> None:
        ranks = dist.get_world_size(optimizer.dp_process_group) / float(optimizer.sequence_parallel_size)
        self._casts_first = not (optimizer.contiguous_gradients and optimizer.reduce_scatter)
        self._scale: Any = torch.div
        self._by, self._afterwards = ranks, 1.0
        if not optimizer.gradient_average:
            self._by = 1.0
        elif predivides(optimizer) and optimizer.postscale_gradients:
            factor = optimizer.gradient_predivide_factor
            self._scale, self._by, self._afterwards = torch.mul, 1.0 / factor, factor / ranks

    def before(self, gradient: torch.Tensor, dtype: torch.dtype, may_overwrite: bool) -> torch.Tensor:
        """This rank's term, flat and in memory of its own: ``gradient`` may share its with an activation's."""
        flat = gradient.detach().reshape(-1)
        if self._casts_first and flat.dtype is not dtype:
            flat = flat.to(dtype)
            return self._scale(flat, self._by, out=flat)
        try:
            term: torch.Tensor = self._scale(flat, self._by)
        except torch_private.OutOfMemoryError:
            if not may_overwrite:
                raise
            term = self._scale(flat, self._by, out=flat)  # DeepSpeed takes that risk with every large gradient
        return term if term.dtype is dtype else term.to(dtype)

    def after(self, total: torch.Tensor) -> None:
        if self._afterwards != 1:
            total.mul_(self._afterwards)
