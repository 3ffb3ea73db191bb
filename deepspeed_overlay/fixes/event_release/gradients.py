# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Reduces ZeRO-3 gradients as they arrive, with no permanent bucket, and releases each at an event.

A large gradient travels from where it lies, in one launch with the others of its module or group. Small ones wait in
DeepSpeed's bucket list, and are copied into one message.

Note [Same order]
    A collective pairs whatever the ranks pass it. They run their modules in one order, but inside a module the order
    of the gradients may depend on the data. So gradients leave, sorted, where a module's backward begins or ends. Each
    step then compares a digest of what was sent, so that ranks that still disagree stop before they update a weight.
"""

from collections import Counter, defaultdict
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.utils import assert_ints_same_as_other_ranks

from ..common import torch_private, upstream_state
from ..common.hook_watch import HookWatch
from ..common.streams import (
    BATCH_BYTES_PER_RANK,
    Stream,
    current_stream,
    record_event,
    switched_to,
)
from .collectives import can_coalesce, reduce_scatter, reduce_scatter_each
from .gradient_partition import GradientPartition
from .release_queue import ReleaseQueue


class GradientRelease:
    def __init__(
        self, optimizer: Any, hooks: HookWatch, budget: int, block_bytes: int, group_bytes: int, knows_boundaries: bool
    ) -> None:
        self.hooks = hooks
        self.partition = GradientPartition(optimizer)
        self._optimizer = optimizer
        self._launch_bytes = group_bytes * can_coalesce(torch.device(get_accelerator().current_device_name()))
        # A batch is copied, so it stays well under one block of the model.
        batch_bytes = min(BATCH_BYTES_PER_RANK * dist.get_world_size(optimizer.dp_process_group), block_bytes // 2)
        self._batch_numel = min(
            optimizer.reduce_bucket_size, batch_bytes // optimizer.communication_data_type.itemsize
        )
        self.arrived: dict[int, tuple[Any, set[Stream]]] = {}  # by ds_id, with the streams that produced them
        self._left_for_hooks: Counter[torch.dtype] = Counter()  # the elements that stock would have in each bucket
        self._producers: dict[torch.dtype, set[Stream]] = defaultdict(set)
        self._digest = 0
        self._knows_boundaries = knows_boundaries  # else any backward may be the last before a step
        self._queue = ReleaseQueue(budget)

    def add(self, param: Any) -> None:
        """Take the gradient that the current stream has just produced."""
        if param.grad is not None and getattr(param, "ds_grad_is_ready", True):
            if self.hooks.gradient_arrived():
                self._leave_for_hooks(param)
            self.arrived.setdefault(param.ds_id, (param, set()))[1].add(current_stream())

    def needs_hook_count(self) -> bool:
        """DeepSpeed walks every weight to learn when backward will end, even if autograd is going to tell it."""
        return not self._optimizer._backward_hook_state.post_backward_callback_queued

    def at_module_edge(self) -> None:
        """See Note [Same order]."""
        if not self.hooks.on:
            self._send_arrived(sorted(self.arrived))

    def send_the_rest(self, comm_dtype: torch.dtype) -> None:
        self.partition.restore()
        self._send_arrived(sorted(self.arrived))
        self._flush(comm_dtype)
        if (stream := self._optimizer.reduce_and_partition_stream) is not None:
            stream.wait_stream(current_stream())  # DeepSpeed zeroes the sums that got nothing, and that may be all

    def drain(self) -> None:
        self._queue.drain()

    def finish(self) -> None:
        """Ends a backward. See Note [Same order]."""
        self._queue.drain()
        self._left_for_hooks.clear()
        if upstream_state.at_boundary(self._optimizer) or not self._knows_boundaries:
            extremes = torch.tensor([self._digest, -self._digest], device=get_accelerator().current_device_name())
            self._digest = 0
            dist.all_reduce(extremes, op=dist.ReduceOp.MAX, group=self._optimizer.dp_process_group)
            if extremes.sum().item():
                raise RuntimeError(
                    "The ranks produced their ZeRO-3 gradients in different orders. Make the module that picks "
                    "weights by its data a leaf module, with deepspeed.utils.set_z3_leaf_modules(model, [ItsClass])."
                )

    def _leave_for_hooks(self, param: Any) -> None:
        """As on stock, gradients stay until the next one doesn't fit in the user's bucket."""
        dtype_of = self._optimizer.get_param_comm_dtype
        comm_dtype = dtype_of(param)
        if self._left_for_hooks[comm_dtype] + param.ds_numel > self._optimizer.reduce_bucket_size:
            others = (other for other, _ in self.arrived.values() if other is not param)
            self._send_arrived(sorted(other.ds_id for other in others if dtype_of(other) is comm_dtype))
            self._flush(comm_dtype)
            del self._left_for_hooks[comm_dtype]
        self._left_for_hooks[comm_dtype] += param.ds_numel
        if torch_private.has_views(param.grad):  # a hook may write to it, and it may be an activation's gradient too
            param.grad.data = param.grad.detach().clone()

    def _send_arrived(self, ds_ids: list[int]) -> None:
        launches: list[tuple[list[Any], torch.dtype, set[Stream]]] = []
        room, kind = 0, None
        for param, producers in [self.arrived.pop(ds_id) for ds_id in ds_ids]:
            if param.grad is None:  # zero_grad() has followed a backward that raised
                continue
            comm_dtype = self._optimizer.get_param_comm_dtype(param)
            if param.ds_numel < self._batch_numel:
                self._add_to_batch(param, comm_dtype, producers)
                continue
            if param.grad.nbytes > room or kind != (comm_dtype, param.ds_process_group):
                launches.append(([], comm_dtype, set()))
                room, kind = self._launch_bytes, (comm_dtype, param.ds_process_group)
            launches[-1][0].append(param)
            launches[-1][2].update(producers)
            room -= param.grad.nbytes
        for params, comm_dtype, producers in launches:
            self._reduce(params, comm_dtype, producers, copied=False)

    def _add_to_batch(self, param: Any, comm_dtype: torch.dtype, producers: set[Stream]) -> None:
        bucket = self._optimizer.ipg_buckets[comm_dtype]
        if bucket.params and bucket.params[0].ds_process_group is not param.ds_process_group:
            self._flush(comm_dtype)
        self._producers[comm_dtype] |= producers
        bucket.params.append(param)
        bucket.elements += param.ds_numel
        if bucket.elements >= self._batch_numel:
            self._flush(comm_dtype)

    def _flush(self, comm_dtype: torch.dtype) -> None:
        bucket = self._optimizer.ipg_buckets[comm_dtype]
        # A weight is listed twice if two checkpointed segments share it, and has no gradient after zero_grad().
        by_id = {param.ds_id: param for param in bucket.params if param.grad is not None}
        bucket.clear_params()
        producers = self._producers.pop(comm_dtype, set())
        if by_id:
            self._reduce([by_id[ds_id] for ds_id in sorted(by_id)], comm_dtype, producers, copied=True)

    @torch.no_grad()
    def _reduce(self, params: list[Any], comm_dtype: torch.dtype, producers: set[Stream], copied: bool) -> None:
        self.partition.restore()
        optimizer, gradients = self._optimizer, [param.grad for param in params]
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
                partitions = _reduce_scatter(gradients, comm_dtype, params[0].ds_process_group, copied)
                if optimizer.sequence_parallel_size != 1:
                    partitions = [part * optimizer.sequence_parallel_size for part in partitions]
                dtypes = map(optimizer._grad_accumulation_dtype, params)
                partitions = [_as(part, dtype) for part, dtype in zip(partitions, dtypes, strict=True)]
                _add_to_sums(optimizer, params, partitions)
        finally:
            if stream is not None:
                self._queue.push(gradients, frozenset(producers), record_event(stream))


def _reduce_scatter(gradients: list[torch.Tensor], dtype: torch.dtype, group: Any, copied: bool) -> list[torch.Tensor]:
    """This rank's part of each averaged gradient.

    The gradients are only read: autograd may have handed over memory that is also the gradient of an activation.
    """
    ranks = dist.get_world_size(group)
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
        optimizer.partition_grads(params, parts)
        return
    sums, adds = upstream_state.gradient_sums(optimizer, ids), ids[0] in begun  # else they are the last step's
    if len(ids) == 1:  # as is any that could overflow the batched kernels (pytorch#156261)
        (sums[0].add_ if adds else sums[0].copy_)(parts[0])
    else:
        (torch_private.add_each if adds else torch_private.copy_each)(sums, parts)
    begun.update(ids)
