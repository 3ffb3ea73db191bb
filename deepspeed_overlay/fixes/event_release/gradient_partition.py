# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets go of ZeRO-3's gradient partition from a step's forward until its first gradient, which is past the peak.

It goes no sooner, since a script can read the last step's gradients there. Whatever looks for it meanwhile gets zeros.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..common import upstream_state
from ..common.streams import current_stream


class _Absent(dict[int, torch.Tensor]):
    def __init__(self, restore: Callable[[], None], optimizer: Any) -> None:
        self._restore, self._optimizer = restore, optimizer

    def __missing__(self, ds_id: int) -> torch.Tensor:
        self._restore()
        part: torch.Tensor = upstream_state.gradient_sums(self._optimizer, [ds_id])[0]
        return part


class GradientPartition:
    def __init__(self, optimizer: Any) -> None:
        self.absent_bytes = 0
        self._optimizer = optimizer
        self._sizes: dict[torch.dtype, dict[int, int]] | None = None  # while it is away, by ds_id

    def drop(self) -> None:
        """Unless it holds gradients of this step."""
        optimizer, begun = self._optimizer, upstream_state.sums_begun(self._optimizer)
        elsewhere = optimizer.offload_optimizer or optimizer.offloaded_states
        if (
            begun is None
            or begun
            or elsewhere
            or self._sizes is not None
            or any(optimizer.averaged_gradients.values())
        ):
            return
        self._sizes = {dtype: {} for dtype in optimizer.grad_partitions_flat_buffers}
        for ds_id, part in getattr(optimizer, upstream_state.GRADIENT_SUMS).items():
            self._sizes[part.dtype][ds_id] = part.numel()
        setattr(optimizer, upstream_state.GRADIENT_SUMS, _Absent(self.restore, optimizer))
        for buffer in optimizer.grad_partitions_flat_buffers.values():
            self.absent_bytes += buffer.nbytes
            buffer.data = buffer.new_empty(0)

    def restore(self) -> None:
        if self._sizes is None:
            return
        optimizer = self._optimizer
        parts: dict[int, torch.Tensor] = {}
        for dtype, sizes in self._sizes.items():
            buffer = optimizer.grad_partitions_flat_buffers[dtype]
            with torch.inference_mode(False):
                buffer.data = buffer.new_empty(sum(sizes.values()))
            parts.update(zip(sizes, buffer.data.zero_().split(list(sizes.values())), strict=True))
        setattr(optimizer, upstream_state.GRADIENT_SUMS, parts)
        self._sizes, self.absent_bytes = None, 0
        if (stream := optimizer.reduce_and_partition_stream) is not None:
            stream.wait_stream(current_stream())
            for buffer in optimizer.grad_partitions_flat_buffers.values():
                buffer.record_stream(stream)  # the engine may be deleted after a backward that raised
