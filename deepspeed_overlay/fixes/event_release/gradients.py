# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Reduces ZeRO-3 gradients as they arrive, with no permanent bucket, and releases each at an event.

Note [Same order]
    Inside a module the order of the gradients may depend on the data. So they become ready, sorted, where a module's
    backward begins or ends. When a ready one leaves is up to the convoy. See Note [One order of calls].
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.utils import assert_ints_same_as_other_ranks

from ..common import torch_private, upstream_state
from ..common.c10d import size_of
from ..common.hook_watch import HookWatch
from ..common.released_gradients import set_gradient
from ..common.streams import (
    BATCH_BYTES_PER_RANK,
    Stream,
    current_stream,
    record_event,
    switched_to,
)
from ..common.wait_clock import Cause, waits_for
from .collectives import can_coalesce, reduce_scatter, reduce_scatter_each
from .gradient_partition import GradientPartition
from .launches import Launch, Packer
from .release_queue import ReleaseQueue


class Carrier(Protocol):
    """Takes the gradients to the other ranks."""

    def expect_gradients(self) -> None: ...

    def offer(self, params: Sequence[Any]) -> None: ...

    def end_gradients(self) -> None: ...


@dataclass(slots=True)
class _Gradient:
    """A gradient that awaits its reduce-scatter, and the streams that have written it."""

    param: Any
    producers: set[Stream]
    taken: torch.Tensor | None = None  # else it is the weight's .grad


class GradientRelease:
    """The reducer of one ZeRO-3 optimizer, which stands in for DeepSpeed's gradient buckets."""

    carrier: Carrier

    def __init__(self, optimizer: Any, hooks: HookWatch, budget: int, block_bytes: int, group_bytes: int) -> None:
        self.hooks = hooks
        self.partition = GradientPartition(optimizer)
        self.optimizer = optimizer
        # A batch is copied, so it stays well under one block of the model.
        batch_bytes = min(BATCH_BYTES_PER_RANK * dist.get_world_size(optimizer.dp_process_group), block_bytes // 2)
        self.packer = Packer(
            optimizer.get_param_comm_dtype,
            min(optimizer.reduce_bucket_size, batch_bytes // optimizer.communication_data_type.itemsize),
            group_bytes * can_coalesce(torch.device(get_accelerator().current_device_name())),
        )
        self.arrived: dict[int, _Gradient] = {}  # by ds_id
        self._ready: dict[int, list[_Gradient]] = {}  # by ds_id, the oldest first
        self._left_for_hooks: Counter[torch.dtype] = Counter()  # the elements that stock would have in each bucket
        self._has_sent_all = False
        self._queue = ReleaseQueue(budget)

    def add(self, param: Any) -> None:
        """Take the gradient that the current stream has just produced."""
        if param.grad is not None and getattr(param, "ds_grad_is_ready", True):
            self.carrier.expect_gradients()
            if self.hooks.gradient_arrived():
                self._leave_for_hooks(param)
            if param.ds_id not in self.arrived:
                self.arrived[param.ds_id] = _Gradient(param, set())
            self.arrived[param.ds_id].producers.add(current_stream())

    def needs_hook_count(self) -> bool:
        """DeepSpeed walks every weight to learn when backward will end, even if autograd is going to tell it."""
        return not self.optimizer._backward_hook_state.post_backward_callback_queued

    def at_module_edge(self) -> None:
        """See Note [Same order]."""
        if not self.hooks.on:
            self._make_ready(sorted(self.arrived))

    def send_the_rest(self) -> None:
        """DeepSpeed asks once for each dtype."""
        if self._has_sent_all:
            return
        self.partition.restore()
        self.carrier.expect_gradients()
        self._make_ready(sorted(self.arrived))
        self.carrier.end_gradients()
        self._has_sent_all = True
        if (stream := self.optimizer.reduce_and_partition_stream) is not None:
            stream.wait_stream(current_stream())  # DeepSpeed zeroes the sums that got nothing, and that may be all

    def drain(self) -> None:
        self._queue.drain()

    def finish(self) -> None:
        """Ends a backward."""
        self._queue.drain()
        self._left_for_hooks.clear()
        self._has_sent_all = False

    def abandon(self) -> None:
        """A backward may have raised. What it left in ``.grad`` stays there, for ``zero_grad`` or the next one."""
        for ds_id, gradients in self._ready.items():
            if gradients[-1].taken is None:
                self.arrived.setdefault(ds_id, gradients[-1]).producers.update(gradients[-1].producers)
        self._ready.clear()
        self._has_sent_all = False

    def ready_ids(self) -> list[int]:
        return sorted(self._ready)

    def count_ready(self, param: Any) -> int:
        return len(self._ready.get(param.ds_id, ()))

    def has_ready(self, params: Sequence[Any]) -> bool:
        return params[0].ds_id in self._ready and all([param.ds_id in self._ready for param in params])

    def worth_sending(self) -> list[int]:
        params = [self._ready[ds_id][0].param for ds_id in self.ready_ids()]
        return [param.ds_id for param in self.packer.worth_sending(params)]

    def _leave_for_hooks(self, param: Any) -> None:
        """As on stock, gradients stay until the next one doesn't fit in the user's bucket."""
        dtype_of = self.packer.dtype_of
        comm_dtype = dtype_of(param)
        if self._left_for_hooks[comm_dtype] + param.ds_numel > self.optimizer.reduce_bucket_size:
            others = (other.param for other in self.arrived.values() if other.param is not param)
            self._make_ready(sorted(other.ds_id for other in others if dtype_of(other) is comm_dtype))
            del self._left_for_hooks[comm_dtype]
        self._left_for_hooks[comm_dtype] += param.ds_numel
        if torch_private.has_views(param.grad):  # it may be an activation's gradient too, and a hook may write to it
            param.grad.data = param.grad.detach().clone()

    def _make_ready(self, ds_ids: list[int]) -> None:
        new = []
        for ds_id in ds_ids:
            gradient = self.arrived.pop(ds_id)
            if (param := gradient.param).grad is None:  # zero_grad() has followed a backward that raised
                continue
            waiting = self._ready.setdefault(ds_id, [])
            if waiting and waiting[-1].taken is None:  # two checkpointed segments share the weight
                waiting[-1].producers |= gradient.producers
            else:
                waiting.append(gradient)
                new.append(param)
            if self.hooks.on:  # they would no longer find it on stock
                waiting[-1].taken, param.grad = param.grad, None
        if new:
            self.carrier.offer(new)

    def _take(self, param: Any, producers: set[Stream]) -> torch.Tensor | None:
        """Its oldest gradient that is ready. Adds the streams that have written that to ``producers``."""
        tensor = None
        if waiting := self._ready.get(param.ds_id):
            gradient = waiting.pop(0)
            if not waiting:
                del self._ready[param.ds_id]
            producers |= gradient.producers
            if (tensor := gradient.taken) is None:
                tensor, param.grad = param.grad, None
                if param.ds_id in self.arrived:  # autograd has added to it
                    producers |= self.arrived.pop(param.ds_id).producers
        if tensor is not None and tensor.numel() != param.ds_numel:
            raise RuntimeError(f"{param.ds_summary()} has a gradient of {tensor.numel()} elements")
        return tensor

    @torch.no_grad()
    def send(self, launch: Launch, on_launch: Callable[[], object]) -> None:
        self.partition.restore()
        optimizer, params = self.optimizer, launch.params
        producers: set[Stream] = set()
        pairs = [(param, self._take(param, producers)) for param in params]
        gradients = [_zeros_for(param, producers) if gradient is None else gradient for param, gradient in pairs]
        stream = optimizer.reduce_and_partition_stream
        if stream is not None:
            for producer in producers:
                stream.wait_stream(producer)
        try:
            with switched_to(stream):
                if optimizer.enable_sanity_checks:
                    assert_ints_same_as_other_ranks(launch.ids)
                # Nothing is allocated after the launch, where an error would lose a finished micro-batch's gradients.
                casts = [
                    _room_to_cast(param, launch.dtype, optimizer._grad_accumulation_dtype(param)) for param in params
                ]
                partitions = _reduce_scatter(gradients, launch.dtype, params[0].ds_process_group, launch.copied)
                on_launch()
                for part in partitions if optimizer.sequence_parallel_size != 1 else ():
                    part.mul_(optimizer.sequence_parallel_size)
                partitions = [
                    part if cast is None else cast[: len(part)].copy_(part)
                    for part, cast in zip(partitions, casts, strict=True)
                ]
                _add_to_sums(optimizer, params, partitions)
        finally:
            if stream is not None:
                self._queue.push(gradients, frozenset(producers), record_event(stream))


def _zeros_for(param: Any, producers: set[Stream]) -> torch.Tensor:
    producers.add(current_stream())
    return torch.zeros(param.ds_numel, dtype=param.dtype, device=get_accelerator().current_device_name())


def _room_to_cast(param: Any, sent: torch.dtype, summed: torch.dtype) -> torch.Tensor | None:
    if sent is summed:
        return None
    return torch.empty(param.partition_numel(), dtype=summed, device=get_accelerator().current_device_name())


@waits_for(Cause.GRADIENTS)
def _reduce_scatter(gradients: list[torch.Tensor], dtype: torch.dtype, group: Any, copied: bool) -> list[torch.Tensor]:
    """This rank's part of each averaged gradient.

    The gradients are only read: autograd may have handed over memory that is also the gradient of an activation.
    """
    ranks = size_of(group)
    blocks = [_padded(_as(gradient, dtype), ranks) for gradient in gradients]
    sizes = [block.numel() // ranks for block in blocks]
    if copied and len(blocks) > 1:
        blocks = [torch.cat([block.view(ranks, size) for block, size in zip(blocks, sizes, strict=True)], 1)]
    # A sum in fp16 could overflow. Dividing afterwards needs no copy, and gives the same bits on 2**n ranks.
    messages = [block.view(-1).div(ranks) if dtype is torch.float16 else block.view(-1) for block in blocks]
    own = messages[0].new_empty(sum(sizes))
    parts = [own] if len(sizes) == 1 else list(own.split_with_sizes(sizes))
    if len(messages) == 1:
        reduce_scatter(own, messages[0], group)
    else:
        reduce_scatter_each(parts, messages, group)
    if dtype is not torch.float16:
        own.div_(ranks)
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


def _add_to_sums(optimizer: Any, params: list[Any], parts: list[torch.Tensor]) -> None:
    """As ``partition_grads``, which goes weight by weight, and is left offload, padding and mixed batches."""
    begun = upstream_state.sums_begun(optimizer)
    usual = not optimizer.offload_optimizer and "partition_grads" not in vars(optimizer)
    ids = [param.ds_id for param in params if 0 < param.ds_numel == param.ds_numel_aligned]
    if begun is None or not usual or len(ids) < len(params) or not (begun.isdisjoint(ids) or begun.issuperset(ids)):
        later = [(param, param.grad) for param in params if param.grad is not None]  # which it would drop
        for param, _ in later:
            param.grad = None
        optimizer.partition_grads(params, parts)
        for param, gradient in later:
            set_gradient(param, gradient)
        return
    sums, adds = upstream_state.gradient_sums(optimizer, ids), ids[0] in begun  # else they are the last step's
    if len(ids) == 1:  # as is any that could overflow the batched kernels (pytorch#156261)
        (sums[0].add_ if adds else sums[0].copy_)(parts[0])
    else:
        (torch_private.add_each if adds else torch_private.copy_each)(sums, parts)
    begun.update(ids)
