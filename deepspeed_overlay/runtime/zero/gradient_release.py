# SPDX-License-Identifier: Apache-2.0
"""Reduces ZeRO-3 gradients as they arrive, with no permanent bucket, and releases each at an event.

A large gradient travels alone, from where it lies. Small ones wait in DeepSpeed's bucket list, and share a collective.

Note [Same order]
    A collective pairs whatever the ranks pass it. They run their modules in one order, but inside a module the order
    of the gradients may depend on the data. So gradients leave, sorted, where a module's backward begins or ends. Each
    step then compares a digest of what was sent, so that ranks that still disagree stop before they update a weight.
"""

import functools
from collections import defaultdict
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.utils import assert_ints_same_as_other_ranks

from . import upstream_state
from .gradient_sums import add_to_sums
from .host_shortcuts import reduce_scatter
from .rank_agreement import state_terms
from .release_queue import ReleaseQueue
from .stream_events import (
    BATCH_BYTES_PER_RANK,
    Stream,
    communication_stream,
    current_stream,
    record_event,
    switched_to,
)


class GradientRelease:
    def __init__(self, optimizer: Any, budget: int, block_bytes: int, knows_boundaries: bool) -> None:
        # A batch is copied, so it stays well under one block of the model.
        batch_bytes = min(BATCH_BYTES_PER_RANK * dist.get_world_size(optimizer.dp_process_group), block_bytes // 2)
        self._batch_numel = min(
            optimizer.reduce_bucket_size, batch_bytes // optimizer.communication_data_type.itemsize
        )
        self._arrived: list[tuple[Any, Stream]] = []
        self._producers: dict[torch.dtype, set[Stream]] = defaultdict(set)
        self._digest = 0
        self._knows_boundaries = knows_boundaries  # else any backward may be the last before a step
        self.queue = ReleaseQueue(budget)

    def add(self, param: Any) -> None:
        """Take the gradient that the current stream has just produced."""
        if param.grad is not None and getattr(param, "ds_grad_is_ready", True):
            self._arrived.append((param, current_stream()))

    def send_arrived(self, optimizer: Any) -> None:
        """See Note [Same order]."""
        if not self._arrived:
            return
        producers: dict[int, set[Stream]] = defaultdict(set)
        params = {}
        while self._arrived:
            param, producer = self._arrived.pop()
            params[param.ds_id] = param
            producers[param.ds_id].add(producer)
        for ds_id in sorted(params):
            if params[ds_id].grad is not None:  # else zero_grad() has followed a backward that raised
                self._send(optimizer, params[ds_id], producers[ds_id])

    def send_the_rest(self, optimizer: Any, comm_dtype: torch.dtype) -> None:
        # A leaf module's weights have no hooks of their own, and one that is tied can get more after the leaf's.
        for params in optimizer.leaf_parameters.values():
            for param in params:
                self.add(param)
        self.send_arrived(optimizer)
        self._flush(optimizer, comm_dtype)

    def finish(self, optimizer: Any) -> None:
        """Ends a backward. See Note [Same order]."""
        self.queue.drain()
        if upstream_state.at_boundary(optimizer) or not self._knows_boundaries:
            extremes = torch.tensor([self._digest, -self._digest], device=get_accelerator().current_device_name())
            self._digest = 0
            dist.all_reduce(extremes, op=dist.ReduceOp.MAX, group=optimizer.dp_process_group)
            if extremes.sum().item():
                raise RuntimeError(
                    "The ranks produced their ZeRO-3 gradients in different orders. Make the module that picks "
                    "weights by its data a leaf module, or set zero_overlay.event_release to false."
                )

    def _send(self, optimizer: Any, param: Any, producers: set[Stream]) -> None:
        comm_dtype = optimizer.get_param_comm_dtype(param)
        if param.ds_numel >= self._batch_numel:
            self._reduce(optimizer, [param], comm_dtype, producers)
            return
        bucket = optimizer.ipg_buckets[comm_dtype]
        if bucket.params and bucket.params[0].ds_process_group is not param.ds_process_group:
            self._flush(optimizer, comm_dtype)
        self._producers[comm_dtype] |= producers
        bucket.params.append(param)
        bucket.elements += param.ds_numel
        if bucket.elements >= self._batch_numel:
            self._flush(optimizer, comm_dtype)

    def _flush(self, optimizer: Any, comm_dtype: torch.dtype) -> None:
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
            self._digest = (self._digest * 1_000_003 + param.ds_id + 1) % (2**61 - 1)
        stream = optimizer.reduce_and_partition_stream
        if stream is not None:
            for producer in producers:
                stream.wait_stream(producer)
        try:
            with switched_to(stream):
                if optimizer.enable_sanity_checks:
                    assert_ints_same_as_other_ranks([param.ds_id for param in params])
                partitions = _reduce_scatter(gradients, comm_dtype, params[0].ds_process_group)
                if optimizer.sequence_parallel_size != 1:
                    partitions = [part * optimizer.sequence_parallel_size for part in partitions]
                dtypes = map(optimizer._grad_accumulation_dtype, params)
                partitions = [_as(part, dtype) for part, dtype in zip(partitions, dtypes, strict=True)]
                add_to_sums(optimizer, params, partitions)
        finally:
            if stream is not None:
                self.queue.push(gradients, frozenset(producers), record_event(stream))


def _reduce_scatter(gradients: list[torch.Tensor], dtype: torch.dtype, group: Any) -> list[torch.Tensor]:
    """This rank's part of each averaged gradient.

    The gradients are only read: autograd may have handed over memory that is also the gradient of an activation.
    """
    ranks = dist.get_world_size(group)
    blocks = [_padded(_as(gradient, dtype), ranks) for gradient in gradients]
    sizes = [block.numel() // ranks for block in blocks]
    if len(blocks) == 1:
        message = blocks[0].view(-1)
    else:
        message = torch.cat([block.view(ranks, size) for block, size in zip(blocks, sizes, strict=True)], 1).view(-1)
    own = message.new_empty(sum(sizes))
    if dtype is torch.float16:  # a sum could overflow
        reduce_scatter(own, message.div(ranks), group)
    else:  # dividing afterwards needs no copy, and gives the same bits when the ranks are a power of two
        reduce_scatter(own, message, group)
        own.div_(ranks)
    parts = (own,) if len(blocks) == 1 else own.split_with_sizes(sizes)
    return [
        part if gradient.numel() % ranks == 0 else part[: max(0, gradient.numel() - dist.get_rank(group) * len(part))]
        for gradient, part in zip(gradients, parts, strict=True)
    ]


def _padded(gradient: torch.Tensor, ranks: int) -> torch.Tensor:
    """Contiguous, and with as many zeros at its end as give each rank an equal part."""
    if padding := -gradient.numel() % ranks:
        gradient = torch.nn.functional.pad(gradient.reshape(-1), (0, padding))
    return gradient.contiguous()


def _as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # to() is slow even when it does nothing


def attach_gradient_release(engine: Any, optimizer: Any) -> None:
    """Goes with the gather schedule: each lets the host run ahead, which the other's stock form can't bound."""
    offload = getattr(optimizer, "parameter_offload", None)
    if offload is None or offload.param_coordinator.module_hooks is None:
        return
    hooks = offload.param_coordinator.module_hooks
    schedule = hooks.schedule
    budget = engine._config.zero_overlay.reduce_budget
    budget = schedule.limits.prefetch_bytes if budget is None else budget
    optimizer.gradient_release = GradientRelease(
        optimizer, budget, schedule.limits.outlier_bytes, upstream_state.knows_boundaries(engine)
    )
    state_terms(engine, "its gradients", reduce_bucket_size=optimizer.reduce_bucket_size)
    schedule.before_outlier = optimizer.gradient_release.queue.drain  # its gradient is about to set the peak
    hooks.at_module_edge = functools.partial(optimizer.gradient_release.send_arrived, optimizer)
    if engine.zero_overlap_comm() and optimizer.reduce_and_partition_stream is not None:
        optimizer.reduce_and_partition_stream = communication_stream()
    for bucket in optimizer.ipg_buckets.values():
        bucket.buffer = None
