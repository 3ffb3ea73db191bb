# SPDX-License-Identifier: Apache-2.0
"""Feeds the ZeRO-1/2 gradient buckets from a ``BufferRing``, so that launching a reduction doesn't stall backward.

DeepSpeed still decides what goes into a bucket and when it is reduced, and still makes the reduction stream wait on
every producer (#8061). ``Event.query`` picks only which memory is used, so the ranks can't diverge.
"""

from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from .buffer_ring import BufferRing, Slot
from .overlay_report import fix_applies, report

_DEVICE_SHARE = 16  # the "auto" budget is this fraction of the device


@dataclass
class _Flush:
    """One bucket on its way to the reduction stream. It names the memory by address so as not to keep it alive."""

    comm_dtype: torch.dtype
    params: list[Any]
    address: int
    nbytes: int


class RingReduction:
    def __init__(self, optimizer: Any, budget: int) -> None:
        numel = min(optimizer.reduce_bucket_size, sum(param.numel() for param in optimizer.param_dict.values()))
        dtype = optimizer._gradient_reduction_buffer_dtype()
        self.ring = BufferRing(optimizer.reduction_stream, numel, dtype, 2 * len(optimizer.ipg_buckets), budget)
        self._filling: dict[torch.dtype, Slot] = {}
        self._no_buffer = torch.empty(0, dtype=dtype, device=get_accelerator().current_device_name())

    def make_room(self, optimizer: Any, param: Any) -> None:
        """Leave the bucket of ``param`` with room for its gradient, and writable from the current stream."""
        if param.numel() == 0 or optimizer.get_gradient_for_reduction(param) is None:
            return
        comm_dtype = optimizer.get_param_comm_dtype(param)
        bucket = optimizer.ipg_buckets[comm_dtype]
        if bucket.elements and bucket.elements + param.numel() > optimizer.reduce_bucket_size:
            optimizer.reduce_ipg_grads(comm_dtype)
        if param.numel() <= optimizer.reduce_bucket_size:
            if comm_dtype not in self._filling:
                self._filling[comm_dtype] = self.ring.take()
                _point_at(bucket, self._filling[comm_dtype].buffer)
            self._filling[comm_dtype].wait_until_writable()

    def start_flush(self, optimizer: Any, comm_dtype: torch.dtype | None) -> list[_Flush]:
        """Note what the bucket of ``comm_dtype``, or every bucket, holds before DeepSpeed reduces and clears it."""
        flushes = []
        for dtype in optimizer.ipg_buckets if comm_dtype is None else [comm_dtype]:
            bucket = optimizer.ipg_buckets[dtype]
            if dtype not in self._filling:
                _point_at(bucket, self._no_buffer)
            if bucket.params:
                params = [optimizer.param_dict[param_id] for _, _, param_id in bucket.params]
                memory = bucket.grads[0].untyped_storage()
                flushes.append(_Flush(dtype, params, memory.data_ptr(), memory.nbytes()))
        return flushes

    def finish_flush(self, optimizer: Any, flushes: list[_Flush]) -> None:
        """Fence the flushed memory, now that all its readers are queued."""
        for flush in flushes:
            for param in flush.params:
                # Nothing reads a gradient that was left behind in the bucket, but it would keep borrowed memory alive.
                if param.grad is not None and param.grad.untyped_storage().data_ptr() == flush.address:
                    param.grad = None
            if slot := self._filling.pop(flush.comm_dtype, None):
                _point_at(optimizer.ipg_buckets[flush.comm_dtype], self._no_buffer)
                self.ring.launched(slot)
            else:
                self.ring.launched_in_place(flush.nbytes)

    def release(self) -> None:
        """Drop every buffer, after the epilogue has waited for the reductions."""
        self._filling.clear()
        self.ring.clear()


def _point_at(bucket: Any, buffer: torch.Tensor) -> None:
    bucket.buffer = [buffer, buffer]  # whichever way DeepSpeed flips bucket.index


def attach_ring_reduction(engine: Any, optimizer: Any) -> None:
    if not isinstance(optimizer, DeepSpeedZeroOptimizer):
        return
    obstacles = {
        "overlap_comm=false": not optimizer.overlap_comm,
        "optimizer offload": optimizer.cpu_offload,
        "contiguous_gradients=false": not optimizer.contiguous_gradients,
        "use_multi_rank_bucket_allreduce=false": not optimizer.use_multi_rank_bucket_allreduce,
        "expert parallelism": optimizer.has_moe_layers,
        "AutoTP": engine.autotp_size() > 1,
        "a grad_accum_dtype other than the weights' dtype": optimizer.use_grad_accum_attribute,
        type(optimizer).__name__: type(optimizer) is not DeepSpeedZeroOptimizer,
        "a device with no streams": get_accelerator().is_synchronized_device(),
    }
    if fix_applies(engine, "reduce_ring", obstacles):
        budget = engine._config.zero_overlay.reduce_budget
        if budget is None:
            budget = get_accelerator().total_memory(get_accelerator().current_device()) // _DEVICE_SHARE
        optimizer.ring_reduction = RingReduction(optimizer, budget)
        report(engine, f"reduce_ring is on, with up to {budget / 1e6:,.0f} MB of gradients in flight")
