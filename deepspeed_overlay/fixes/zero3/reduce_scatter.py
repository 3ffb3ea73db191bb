# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Reduce-scatters ZeRO-3 gradients from where they lie, with no permanent bucket, and releases each at an event."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.utils import assert_ints_same_as_other_ranks

from ..common import torch_private, upstream_state
from ..common.c10d import size_of
from ..common.collectives import FLAT, Collectives
from ..common.inflight_queue import HeldBucket, InFlightQueue
from ..common.packing import padding_to_align
from ..common.released_gradients import set_gradient
from ..common.streams import Stream, current_stream, record_event, switched_to
from ..common.upstream_types import Zero3Param
from ..common.wait_clock import Cause, waits_for
from .gradient_partition import GradientPartition
from .gradients import UnreducedGradients


class ReduceScatterer:
    """The reduction stream of one ZeRO-3 optimizer, and the gradients that are in flight on it."""

    def __init__(
        self, optimizer: Any, gradients: UnreducedGradients, budget_bytes: int, collectives: Collectives = FLAT
    ) -> None:
        """The newest bucket is in flight on top of ``budget_bytes``, or nothing would overlap."""
        self.gradients = gradients
        self.partition = GradientPartition(optimizer)
        self.in_flight = InFlightQueue()
        self._optimizer = optimizer
        self._budget_bytes = budget_bytes
        self._collectives = collectives
        weakref.finalize(self, self.in_flight.drain).atexit = False  # a backward that raised never drains the queue

    @torch.no_grad()
    def launch(self, params: list[Zero3Param], is_copied: bool, on_launch: Callable[[], object]) -> None:
        """Reduces one bucket, with zeros for the gradients that aren't ready, and adds it to the partition.

        It calls ``on_launch`` once the collective is launched, after which an error must not launch it again.
        """
        self.partition.restore()
        optimizer, stream = self._optimizer, self._optimizer.reduce_and_partition_stream
        dtype = optimizer.get_param_comm_dtype(params[0])
        producers: set[Stream] = set()
        taken = [(param, self.gradients.take(param, producers)) for param in params]
        gradients = [_zeros_for(param, producers) if gradient is None else gradient for param, gradient in taken]
        if stream is not None:
            for producer in producers:
                stream.wait_stream(producer)
        try:
            with switched_to(stream):
                if optimizer.enable_sanity_checks:
                    assert_ints_same_as_other_ranks([param.ds_id for param in params])
                # Nothing is allocated after the launch, where an error would lose a finished micro-batch's gradients.
                casts = [_room_to_cast(param, dtype, optimizer._grad_accumulation_dtype(param)) for param in params]
                parts = _reduce_scatter(self._collectives, gradients, dtype, params[0].ds_process_group, is_copied)
                on_launch()
                for part in parts if optimizer.sequence_parallel_size != 1 else ():
                    part.mul_(optimizer.sequence_parallel_size)
                pairs = zip(parts, casts, strict=True)
                _accumulate(optimizer, params, [p if cast is None else cast[: len(p)].copy_(p) for p, cast in pairs])
            self.gradients.note_sent(param for param, gradient in taken if gradient is not None)
        finally:
            if stream is not None:
                nbytes = sum([gradient.nbytes for gradient in gradients])
                bucket = HeldBucket(nbytes, record_event(stream), gradients, frozenset(producers))
                self.in_flight.push(bucket, older_bytes=self._budget_bytes)


def _zeros_for(param: Zero3Param, producers: set[Stream]) -> torch.Tensor:
    producers.add(current_stream())
    return torch.zeros(param.ds_numel, dtype=param.dtype, device=get_accelerator().current_device_name())


def _room_to_cast(param: Zero3Param, sent: torch.dtype, accumulated: torch.dtype) -> torch.Tensor | None:
    if sent is accumulated:
        return None
    return torch.empty(param.partition_numel(), dtype=accumulated, device=get_accelerator().current_device_name())


@waits_for(Cause.GRADIENTS)
def _reduce_scatter(
    collectives: Collectives, gradients: list[torch.Tensor], dtype: torch.dtype, group: Any, copied: bool
) -> list[torch.Tensor]:
    """This rank's part of each averaged gradient.

    The gradients are only read: autograd may have handed over memory that is also the gradient of an activation.
    """
    ranks = size_of(group)
    blocks = [_padded(_as(gradient, dtype), ranks) for gradient in gradients]
    sizes = [block.numel() // ranks for block in blocks]
    if copied and len(blocks) > 1:
        if padding := padding_to_align(sum(sizes), dtype.itemsize):
            sizes, blocks = [*sizes, padding], [*blocks, blocks[0].new_zeros(ranks * padding)]
        blocks = [torch.cat([block.view(ranks, size) for block, size in zip(blocks, sizes, strict=True)], 1)]
    # A sum in fp16 could overflow. Dividing afterwards needs no copy, and gives the same bits on 2**n ranks.
    messages = [block.view(-1).div(ranks) if dtype is torch.float16 else block.view(-1) for block in blocks]
    own = messages[0].new_empty(sum(sizes))
    parts = [own] if len(sizes) == 1 else list(own.split_with_sizes(sizes))
    collectives.reduce_scatter([own] if len(messages) == 1 else parts, messages, group)
    if dtype is not torch.float16:
        own.div_(ranks)
    return [
        part if gradient.numel() % ranks == 0 else part[: max(0, gradient.numel() - dist.get_rank(group) * len(part))]
        for gradient, part in zip(gradients, parts, strict=False)  # the last part may be padding
    ]


def _padded(gradient: torch.Tensor, ranks: int) -> torch.Tensor:
    """Contiguous, and with as many zeros at its end as give each rank an equal part."""
    if padding := -gradient.numel() % ranks:
        gradient = torch.nn.functional.pad(gradient.reshape(-1), (0, padding))
    return gradient.contiguous()


def _as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # to() is slow even when it does nothing


def _accumulate(optimizer: Any, params: list[Zero3Param], parts: list[torch.Tensor]) -> None:
    """Adds the reduced ``parts`` to the gradient partition in one kernel.

    DeepSpeed's ``partition_grads`` goes weight by weight. It is left the jobs with offload, weights with padding, and
    buckets of which only some weights have had a gradient in this step.
    """
    begun = upstream_state.ids_with_gradients(optimizer)
    usual = not optimizer.offload_optimizer and "partition_grads" not in vars(optimizer)
    ids = [param.ds_id for param in params if 0 < param.ds_numel == param.ds_numel_aligned]
    if begun is None or not usual or len(ids) < len(params) or not (begun.isdisjoint(ids) or begun.issuperset(ids)):
        newer = [(param, param.grad) for param in params if param.grad is not None]  # which it would drop
        for param, _ in newer:
            param.grad = None
        optimizer.partition_grads(params, parts)
        for param, gradient in newer:
            set_gradient(param, gradient)
        return
    totals, adds = upstream_state.gradient_partitions(optimizer, ids), ids[0] in begun  # else they are the last step's
    if len(ids) == 1:  # as is any gradient that could overflow the batched kernels (pytorch#156261)
        (totals[0].add_ if adds else totals[0].copy_)(parts[0])
    else:
        (torch_private.add_each if adds else torch_private.copy_each)(totals, parts)
    begun.update(ids)
