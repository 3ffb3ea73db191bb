# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Feeds the ZeRO-1/2 gradient buckets from a ``BufferRing``, so that launching a reduction doesn't stall backward.

DeepSpeed still does the arithmetic, and makes the reduction stream wait for an event from every producer (#8061).
What is reduced, and when, follows from the gradients' order alone. ``Event.query`` picks only which memory is used,
so the ranks can't diverge.

Note [Tail]
    Between the micro-batches of a ZeRO-2 step nothing reads the running sum. So it is added up on the reduction
    stream, and the last reductions run under the next forward. Wherever a reader could see a gradient, backward ends
    by waiting for that stream.

Note [Buckets for hooks]
    While the script has hooks that may look at gradients, they see what they would on stock. A bucket has the user's
    size, and leaves when the next gradient doesn't fit. By then the bucket before it has been reduced, or it has
    itself if the config doesn't ask for overlap.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from ..common import torch_private, upstream_state
from ..common.hook_watch import HookWatch
from ..common.streams import current_stream
from .buffer_ring import BufferRing, Slot
from .tail import Tail


class RingReduction:
    def __init__(self, optimizer: Any, ring: BufferRing, tail: Tail, hooks: HookWatch, user_bucket_size: int) -> None:
        dtype = optimizer._gradient_reduction_buffer_dtype()
        self.ring = ring
        self._tail = tail
        self.hooks = hooks
        self._stock_overlaps = bool(optimizer.overlap_comm)
        self._bucket_sizes = {False: optimizer.reduce_bucket_size, True: user_bucket_size}
        self._hooked = False  # Note [Buckets for hooks]
        self._has_reduced = False
        self._filling: dict[torch.dtype, Slot] = {}
        self._no_buffer = torch.empty(0, dtype=dtype, device=get_accelerator().current_device_name())
        self._flushing = False
        self._overflows: list[torch.Tensor] = []

    def make_room(self, optimizer: Any, param: Any) -> None:
        """Leave the bucket of ``param`` with room for its gradient, and writable from the current stream."""
        gradient = optimizer.get_gradient_for_reduction(param)
        if param.numel() == 0 or gradient is None:
            return
        self._has_reduced = True
        if self.hooks.gradient_arrived() != self._hooked:
            self._change_buckets(optimizer)
        comm_dtype = optimizer.get_param_comm_dtype(param)
        bucket = optimizer.ipg_buckets[comm_dtype]
        if bucket.elements and bucket.elements + param.numel() > optimizer.reduce_bucket_size:
            optimizer.reduce_ipg_grads(comm_dtype)
        if not getattr(param, "ds_grad_is_ready", True):
            return
        if optimizer.contiguous_gradients and param.numel() <= optimizer.reduce_bucket_size:
            if comm_dtype not in self._filling:
                self._filling[comm_dtype] = self.ring.take()
                _point_at(bucket, self._filling[comm_dtype].buffer)
            self._filling[comm_dtype].wait_until_writable()
        elif not (optimizer.cpu_offload and optimizer.contiguous_gradients):  # where DeepSpeed makes this copy
            # It will be reduced in place, and may be memory that autograd also uses for an activation's gradient.
            with contextlib.suppress(torch_private.OutOfMemoryError):  # then take that risk, as DeepSpeed does
                gradient.data = gradient.detach().clone(memory_format=torch.contiguous_format)

    def _change_buckets(self, optimizer: Any) -> None:
        """See Note [Buckets for hooks]."""
        optimizer.reduce_ipg_grads()
        self.ring.drain()
        self._hooked = not self._hooked
        optimizer.reduce_bucket_size = self._bucket_sizes[self._hooked]
        self.ring.resize(slot_numel(optimizer), lends=not self._hooked)

    def flush_if_full(self, optimizer: Any, param: Any) -> None:
        comm_dtype = optimizer.get_param_comm_dtype(param)
        if optimizer.ipg_buckets[comm_dtype].elements >= optimizer.reduce_bucket_size and not self._hooked:
            optimizer.reduce_ipg_grads(comm_dtype)

    @contextlib.contextmanager
    def flushing(self, optimizer: Any, comm_dtype: torch.dtype | None) -> Iterator[None]:
        """Surrounds DeepSpeed's reduction of one bucket, or of all, and then fences the memory that it reads."""
        flushed = {}
        for dtype in optimizer.ipg_buckets if comm_dtype is None else [comm_dtype]:
            bucket = optimizer.ipg_buckets[dtype]
            if dtype not in self._filling:
                _point_at(bucket, self._no_buffer)
            if bucket.params or dtype in self._filling:
                # By address: DeepSpeed may move a gradient, and a reference would keep its old memory alive.
                params = [optimizer.param_dict[param_id] for _, _, param_id in bucket.params]
                addresses = {_storage_address(gradient) for gradient in bucket.grads if optimizer.contiguous_gradients}
                flushed[dtype] = (params, addresses, sum(gradient.nbytes for gradient in bucket.grads))
        if self._hooked and self._stock_overlaps:
            current_stream().wait_stream(optimizer.reduction_stream)
        self._flushing = True
        try:
            with get_accelerator().stream(optimizer.reduction_stream):
                yield
        finally:
            self._flushing = False
            for dtype, (params, addresses, nbytes) in flushed.items():
                for param in () if self._hooked and not optimizer.use_grad_accum_attribute else params:
                    # Nothing reads a gradient that was left behind, but it would keep a slot or a loan alive.
                    gradient = optimizer.get_gradient_for_reduction(param)
                    if gradient is not None and _storage_address(gradient) in addresses:
                        optimizer.clear_grad_attribute(param)
                _point_at(optimizer.ipg_buckets[dtype], self._no_buffer)
                if slot := self._filling.pop(dtype, None):
                    self.ring.launched(slot)
                else:
                    self.ring.launched_in_place(nbytes)
            if self._hooked and not self._stock_overlaps:
                current_stream().wait_stream(optimizer.reduction_stream)

    @contextlib.contextmanager
    def ending_backward(self, optimizer: Any) -> Iterator[None]:
        """Surrounds DeepSpeed's epilogue, which adds this backward's gradients to the step's. See Note [Tail]."""
        optimizer.reduce_ipg_grads()
        if _sum_is_private(optimizer):
            # A weight that got no gradient gets zeros, in memory that the last step may still be reading.
            optimizer.reduction_stream.wait_stream(get_accelerator().current_stream())
            with get_accelerator().stream(optimizer.reduction_stream):
                yield
            self.ring.carry_over(min(self._tail.allowance(), self.ring.budget))
        else:
            self.wait_for_reductions(optimizer)
            yield
            optimizer._wait_for_offload_copies()  # safe_get_full_grad reads them from the host

    def wait_for_reductions(self, optimizer: Any) -> None:
        self.ring.drain()
        if self._overflows and torch.stack(self._overflows).any().item():
            optimizer.local_overflow = True
        self._overflows.clear()
        if self._has_reduced:  # so every rank comes
            self._has_reduced = False
            self.hooks.poll()

    def make_room_in_partition(self, optimizer: Any, param: Any, group: int | None) -> None:
        """Grow the partition a gradient at a time. All of it at the first small bucket would raise the peak."""
        group = optimizer._get_param_group_idx(param) if group is None else group
        if not optimizer.cpu_offload and not optimizer._use_compact_grad_partition_buffer(group):
            optimizer.grads_in_partition = self._no_buffer.new_empty(param.numel(), dtype=optimizer.dtype)
            optimizer.grads_in_partition_offset = 0

    def defers_overflow_check(self, optimizer: Any, gradient: torch.Tensor | None) -> bool:
        """With offload, DeepSpeed reads each gradient's verdict at once, so the host waits for its reduction."""
        if self._flushing and gradient is not None:
            self._overflows.append(optimizer._has_inf_or_nan(gradient.data))
        return self._flushing

    def orders_offload_copies(self, optimizer: Any) -> bool:
        """Copies to and from pinned memory run in the reduction stream's order, so the host needn't wait for them."""
        return self._flushing and bool(optimizer.cpu_offload_pin_memory)


def slot_numel(optimizer: Any) -> int:
    return int(min(optimizer.reduce_bucket_size, sum(param.numel() for param in optimizer.param_dict.values())))


def _point_at(bucket: Any, buffer: torch.Tensor) -> None:
    bucket.buffer = [buffer, buffer]  # whichever way DeepSpeed flips bucket.index
    bucket.reuse_events.clear()  # they belong to an index, and a slot brings its own


def _sum_is_private(optimizer: Any) -> bool:
    return not (
        upstream_state.at_boundary(optimizer)
        or optimizer.cpu_offload
        or not optimizer.partition_gradients
        or any(gradients is not None for gradients in optimizer.averaged_gradients.values())
    )


def _storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def join_adjacent(slices: list[torch.Tensor]) -> list[torch.Tensor]:
    """One view in place of ``slices`` if they lie end to end, so that nothing is flattened or copied back."""
    adjacent = all(
        _storage_address(after) == _storage_address(before)
        and after.storage_offset() == before.storage_offset() + before.numel()
        for before, after in itertools.pairwise(slices)
    )
    if not adjacent or not all(piece.is_contiguous() for piece in slices):
        return slices
    return [slices[0].as_strided([sum(piece.numel() for piece in slices)], [1])]
