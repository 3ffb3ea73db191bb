# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets go of ZeRO-3's gradient partition from a step's forward until its first gradient, which is past the peak.

On stock a script can still read the last step's gradients in that time. So in the first steps a partition that isn't
too large is copied to the host before it goes, and if the script reads it, it never goes again. Any other read in that
time is an error.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..common import upstream_state
from ..common.streams import current_stream

_STEPS_WITH_A_COPY = 3
_MOST_COPIED_BYTES = 2 * 2**30  # the job may have little host memory to spare


class _Absent(dict[int, torch.Tensor]):
    """Stands in for the optimizer's table of gradient partitions, and reports a look at it."""

    def __init__(self, restore: Callable[[], None], optimizer: Any) -> None:
        self._restore, self._optimizer = restore, optimizer

    def __missing__(self, ds_id: int) -> torch.Tensor:
        self._restore()
        part: torch.Tensor = upstream_state.gradient_partitions(self._optimizer, [ds_id])[0]
        return part


class GradientPartition:
    """This rank's shard of the accumulated gradients, which DeepSpeed allocates once and for all."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._sizes: dict[torch.dtype, dict[int, int]] | None = None  # while it is freed, by ds_id
        self._on_host: dict[torch.dtype, torch.Tensor] = {}
        self._drops = 0
        self._script_reads_it = False

    def drop(self) -> None:
        """Frees the partition, unless it holds gradients of this step."""
        optimizer, begun = self._optimizer, upstream_state.ids_with_gradients(self._optimizer)
        elsewhere = optimizer.offload_optimizer or optimizer.offloaded_states
        if (
            begun is None
            or begun
            or elsewhere
            or self._script_reads_it
            or self._sizes is not None
            or any(optimizer.averaged_gradients.values())
        ):
            return
        buffers = optimizer.grad_partitions_flat_buffers
        nbytes = sum(buffer.nbytes for buffer in buffers.values())
        if self._drops < _STEPS_WITH_A_COPY and nbytes <= _MOST_COPIED_BYTES:
            self._on_host = {dtype: buffer.data.cpu() for dtype, buffer in buffers.items()}
        self._drops += 1
        self._sizes = {dtype: {} for dtype in buffers}
        for ds_id, part in getattr(optimizer, upstream_state.GRADIENT_PARTITIONS).items():
            self._sizes[part.dtype][ds_id] = part.numel()
        setattr(optimizer, upstream_state.GRADIENT_PARTITIONS, _Absent(self._serve_read, optimizer))
        for buffer in buffers.values():
            buffer.data = buffer.new_empty(0)

    def restore(self) -> None:
        """Brings it back as zeros, for this step's gradients."""
        if self._sizes is None:
            return
        optimizer, self._on_host = self._optimizer, {}
        parts: dict[int, torch.Tensor] = {}
        for dtype, sizes in self._sizes.items():
            buffer = optimizer.grad_partitions_flat_buffers[dtype]
            with torch.inference_mode(False):
                buffer.data = buffer.new_empty(sum(sizes.values()))
            parts.update(zip(sizes, buffer.data.zero_().split(list(sizes.values())), strict=True))
        setattr(optimizer, upstream_state.GRADIENT_PARTITIONS, parts)
        self._sizes = None
        if (stream := optimizer.reduce_and_partition_stream) is not None:
            stream.wait_stream(current_stream())
            for buffer in optimizer.grad_partitions_flat_buffers.values():
                buffer.record_stream(stream)  # the engine may be deleted after a backward that raised

    def _serve_read(self) -> None:
        if not (on_host := self._on_host):
            raise RuntimeError(
                "The script asks for a gradient between a step's forward and its backward, where ZeRO-3 has freed the "
                "last step's gradients. Ask for those before the forward, and for this step's after backward."
            )
        self._script_reads_it = True
        self.restore()
        for dtype, copy in on_host.items():
            self._optimizer.grad_partitions_flat_buffers[dtype].copy_(copy)
