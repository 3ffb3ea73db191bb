# SPDX-License-Identifier: Apache-2.0
"""Reduces ZeRO-3 gradients as they arrive, with no permanent bucket, and releases each at an event.

A large gradient travels alone, from where it lies. Small ones wait in DeepSpeed's bucket list, and share a collective.
"""

from collections import defaultdict
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.utils import assert_ints_same_as_other_ranks

from .release_queue import ReleaseQueue
from .stream_events import BATCH_BYTES_PER_RANK, Stream, record_event


class GradientRelease:
    def __init__(self, optimizer: Any, budget: int) -> None:
        batch_bytes = BATCH_BYTES_PER_RANK * dist.get_world_size(optimizer.dp_process_group)
        self._batch_numel = min(
            optimizer.reduce_bucket_size, batch_bytes // optimizer.communication_data_type.itemsize
        )
        self._producers: dict[torch.dtype, set[Stream]] = defaultdict(set)
        self.queue = ReleaseQueue(budget)

    def add(self, optimizer: Any, param: Any) -> None:
        """Take the gradient that the current stream has just produced."""
        if param.grad is None or not getattr(param, "ds_grad_is_ready", True):
            return
        comm_dtype = optimizer.get_param_comm_dtype(param)
        producer = get_accelerator().current_stream()
        if param.ds_numel >= self._batch_numel:
            self._reduce(optimizer, [param], comm_dtype, {producer})
            return
        bucket = optimizer.ipg_buckets[comm_dtype]
        if bucket.params and bucket.params[0].ds_process_group is not param.ds_process_group:
            self.flush(optimizer, comm_dtype)
        self._producers[comm_dtype].add(producer)
        bucket.params.append(param)
        bucket.elements += param.ds_numel
        if bucket.elements >= self._batch_numel:
            self.flush(optimizer, comm_dtype)

    def flush(self, optimizer: Any, comm_dtype: torch.dtype) -> None:
        bucket = optimizer.ipg_buckets[comm_dtype]
        # A weight is listed twice if two checkpointed segments share it, and has no gradient after zero_grad().
        by_id = {param.ds_id: param for param in bucket.params if param.grad is not None}
        bucket.clear_params()
        producers = self._producers.pop(comm_dtype, set())
        if by_id:
            self._reduce(optimizer, [by_id[ds_id] for ds_id in sorted(by_id)], comm_dtype, producers)

    @torch.no_grad()
    def _reduce(self, optimizer: Any, params: list[Any], comm_dtype: torch.dtype, producers: set[Stream]) -> None:
        gradients = [param.grad for param in params]
        for param, gradient in zip(params, gradients, strict=True):
            if gradient.numel() != param.ds_numel:
                raise RuntimeError(f"{param.ds_summary()} has a gradient of {gradient.numel()} elements")
            param.grad = None
        stream = optimizer.reduce_and_partition_stream
        if stream is not None:
            for producer in producers:
                stream.wait_stream(producer)
        try:
            with get_accelerator().stream(stream):
                if optimizer.enable_sanity_checks:
                    assert_ints_same_as_other_ranks([param.ds_id for param in params])
                partitions = _reduce_scatter(gradients, comm_dtype, params[0].ds_process_group)
                if optimizer.sequence_parallel_size != 1:
                    partitions = [part * optimizer.sequence_parallel_size for part in partitions]
                dtypes = map(optimizer._grad_accumulation_dtype, params)
                partitions = [part.to(dtype) for part, dtype in zip(partitions, dtypes, strict=True)]
                optimizer.partition_grads(params, partitions)
        finally:
            if stream is not None:
                self.queue.push(gradients, frozenset(producers), record_event(stream))


def _reduce_scatter(gradients: list[torch.Tensor], dtype: torch.dtype, group: Any) -> list[torch.Tensor]:
    """This rank's part of each averaged gradient.

    The gradients are only read: autograd may have handed over memory that is also the gradient of an activation.
    """
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    blocks = [_by_rank(gradient.to(dtype), ranks) for gradient in gradients]
    rows = blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)
    own = rows.new_empty(rows.shape[1])
    if dtype is torch.float16:  # a sum could overflow
        dist.reduce_scatter_fn(own, rows.div(ranks).view(-1), group=group)
    else:  # dividing afterwards needs no copy, and gives the same bits when the ranks are a power of two
        dist.reduce_scatter_fn(own, rows.view(-1), group=group)
        own.div_(ranks)
    parts = own.split_with_sizes([block.shape[1] for block in blocks])
    return [
        part if gradient.numel() % ranks == 0 else part[: max(0, gradient.numel() - rank * len(part))]
        for gradient, part in zip(gradients, parts, strict=True)
    ]


def _by_rank(gradient: torch.Tensor, ranks: int) -> torch.Tensor:
    """One row for each rank, padded with zeros."""
    flat = gradient.contiguous().view(-1)
    if padding := -flat.numel() % ranks:
        flat = torch.nn.functional.pad(flat, (0, padding))
    return flat.view(ranks, flat.numel() // ranks)


def attach_gradient_release(engine: Any, optimizer: Any) -> None:
    """Goes with the gather schedule: each lets the host run ahead, which the other's stock form can't bound."""
    offload = getattr(optimizer, "parameter_offload", None)
    if offload is None or offload.param_coordinator.module_hooks is None:
        return
    schedule = offload.param_coordinator.module_hooks.schedule
    budget = engine._config.zero_overlay.reduce_budget
    optimizer.gradient_release = GradientRelease(
        optimizer, schedule.limits.prefetch_bytes if budget is None else budget
    )
    schedule.before_outlier = optimizer.gradient_release.queue.drain  # its gradient is about to set the peak
    for bucket in optimizer.ipg_buckets.values():
        bucket.buffer = None
