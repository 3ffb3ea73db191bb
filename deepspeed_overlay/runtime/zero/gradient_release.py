# SPDX-License-Identifier: Apache-2.0
"""Reduces ZeRO-3 gradients as they arrive, with no permanent bucket, and releases each at an event.

DeepSpeed's own flush still averages and partitions. It gets small batches, so a large gradient travels alone and
needs no interleaved copy, and the gradients are taken from it before it would call ``record_stream`` on them.
"""

import sys
from collections import defaultdict
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from .release_queue import ReleaseQueue
from .stream_events import Stream, record_event
from .weight_gather import BATCH_BYTES_PER_RANK


class GradientRelease:
    def __init__(self, optimizer: Any, budget: int) -> None:
        batch_bytes = BATCH_BYTES_PER_RANK * dist.get_world_size(optimizer.dp_process_group)
        self.batch_numel = min(optimizer.reduce_bucket_size, batch_bytes // optimizer.communication_data_type.itemsize)
        self.queue = ReleaseQueue(budget)
        self._producers: dict[torch.dtype, set[Stream]] = defaultdict(set)
        self._reducing: list[torch.Tensor] = []

    def added(self, optimizer: Any, param: Any) -> torch.dtype | None:
        """Call after the hook of ``param``. Returns the dtype of its bucket if that is now full."""
        comm_dtype = optimizer.get_param_comm_dtype(param)
        self._producers[comm_dtype].add(get_accelerator().current_stream())
        return comm_dtype if optimizer.ipg_buckets[comm_dtype].elements >= self.batch_numel else None

    def start_reduce(self, optimizer: Any, params: list[Any], comm_dtype: torch.dtype) -> None:
        """On the reduction stream: hold the gradients, and put them in the form that the bucket gave them."""
        self._reducing = [param.grad.detach() for param in params]
        for param in params:
            # A lone gradient is reduced in place, but its memory may also be the gradient of an activation that
            # backward has yet to read. So it is copied, unless it is too large for DeepSpeed to copy either.
            copy = len(params) == 1 and param.ds_numel <= optimizer.reduce_bucket_size
            param.grad.data = param.grad.to(comm_dtype, memory_format=torch.contiguous_format, copy=copy).contiguous()

    def finish_reduce(self, params: list[Any]) -> None:
        for param in params:
            param.grad = None

    def flushed(self, optimizer: Any, comm_dtype: torch.dtype) -> None:
        """Call after a flush, when every reader of its gradients is queued."""
        gradients, self._reducing = self._reducing, []
        stream = optimizer.reduce_and_partition_stream
        if gradients and stream is not None:
            self.queue.push(gradients, frozenset(self._producers.pop(comm_dtype, ())), record_event(stream))


def attach_gradient_release(engine: Any, optimizer: Any) -> None:
    """Goes with the gather schedule: each lets the host run ahead, which the other's stock form can't bound."""
    offload = getattr(optimizer, "parameter_offload", None)
    if offload is None or offload.param_coordinator.gather_schedule is None:
        return
    budget = engine._config.zero_overlay.reduce_budget
    if budget is None:
        budget = offload.param_coordinator.gather_schedule.limits.prefetch_bytes
    optimizer.gradient_release = GradientRelease(optimizer, budget)
    optimizer.contiguous_gradients = False
    for bucket in optimizer.ipg_buckets.values():
        bucket.buffer = None
    optimizer.max_param_reduce_events = sys.maxsize  # the queue bounds memory without blocking the host
