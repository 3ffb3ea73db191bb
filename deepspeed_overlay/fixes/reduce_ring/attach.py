# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides whether a ZeRO-1/2 engine gets the ring, and with which sizes."""

from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ..common.consensus import Consensus
from ..common.engine_log import Obstacles, fix_applies, report, report_lost_gains
from ..common.hook_watch import HookWatch
from ..common.rank_check import state_terms
from ..common.streams import BATCH_BYTES_PER_RANK, communication_stream
from .buffer_ring import BufferRing
from .reduction import RingReduction, slot_numel
from .tail import FixedTail, Tail, TailWatch

_DEVICE_SHARE = 16  # the "auto" budget is this fraction of the device
_BUCKET_BYTES = 128 * 2**20  # enough to fill a link; a larger bucket only leaves more to send when backward ends


def attach_ring_reduction(engine: Any, optimizer: Any, more_obstacles: Obstacles = ()) -> None:
    if not isinstance(optimizer, DeepSpeedZeroOptimizer):
        return
    obstacles = {
        "overlap_comm=false": not optimizer.overlap_comm,
        "AutoTP": engine.autotp_size() > 1,
        type(optimizer).__name__: type(optimizer) is not DeepSpeedZeroOptimizer,
        "a device with no streams": get_accelerator().is_synchronized_device(),
    }
    if not fix_applies(engine, "reduce_ring", obstacles, more_obstacles):
        return
    dtype = optimizer._gradient_reduction_buffer_dtype()
    budget = engine._config.zero_overlay.reduce_budget
    if budget is None:
        budget = get_accelerator().total_memory(get_accelerator().current_device()) // _DEVICE_SHARE
    user_bucket_size = optimizer.reduce_bucket_size
    bucket_bytes = max(_BUCKET_BYTES, BATCH_BYTES_PER_RANK * dist.get_world_size(optimizer.dp_process_group))
    optimizer.reduce_bucket_size = min(user_bucket_size, bucket_bytes // dtype.itemsize)
    optimizer.reduction_stream = communication_stream()
    ring = BufferRing(optimizer.reduction_stream, slot_numel(optimizer), dtype, 2 * len(optimizer.ipg_buckets), budget)
    tail = _tail(engine, optimizer, ring, user_bucket_size * dtype.itemsize)
    hooks = HookWatch(engine, optimizer, Consensus(optimizer.dp_process_group))
    optimizer.ring_reduction = RingReduction(optimizer, ring, tail, hooks, user_bucket_size)
    engine.tput_timer.sync_current_stream = True  # or it would wait for the tail
    state_terms(engine, "reduce_ring", bucket_size=user_bucket_size)
    report(engine, f"reduce_ring is on, with up to {budget / 1e6:,.0f} MB of gradients in flight")
    report_lost_gains(engine)


def begin_ring_forward(optimizer: Any) -> None:
    """Call as the engine's forward begins."""
    if getattr(optimizer, "ring_reduction", None) is not None:
        optimizer.ring_reduction.hooks.begin_forward()


def _tail(engine: Any, optimizer: Any, ring: BufferRing, user_bucket_bytes: int) -> Tail:
    if not optimizer.partition_gradients or optimizer.cpu_offload:
        return FixedTail(0)
    # NCCL can deadlock when two communicators are busy at once and the ranks' devices start them in different orders.
    others = engine.has_moe_layers or engine.mpu is not None or engine.sequence_parallel_size > 1
    if others or any(isinstance(module, torch.nn.SyncBatchNorm) for module in engine.module.modules()):
        report(engine, "gains less, because forward has collectives of its own, which no reduction may run beside")
        return FixedTail(0)
    if engine._config.zero_overlay.reduce_budget is not None:
        return FixedTail(ring.budget)
    return TailWatch(engine, ring, user_bucket_bytes)
