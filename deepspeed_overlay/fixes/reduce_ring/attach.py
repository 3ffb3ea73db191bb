# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides which parts of the fix a ZeRO-1/2 engine gets, and with which sizes."""

from collections.abc import Mapping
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
from .headroom import Headroom
from .reduction import RingReduction, slot_numel
from .tail import FixedTail, Tail, TailWatch
from .weight_stream import WeightStream

_DEVICE_SHARE = 16  # the "auto" budget is this fraction of the device
_BUCKET_BYTES = 128 * 2**20  # enough to fill a link; a larger bucket only leaves more to send when backward ends


def attach_ring_reduction(engine: Any, optimizer: Any, more_obstacles: Obstacles = ()) -> None:
    if not isinstance(optimizer, DeepSpeedZeroOptimizer):
        return
    has_ring = (no_ring := _why_no_ring(engine, optimizer)) is None
    has_owners = optimizer.reduce_scatter and optimizer.contiguous_gradients
    obstacles = {
        "AutoTP": engine.autotp_size() > 1,
        type(optimizer).__name__: type(optimizer) is not DeepSpeedZeroOptimizer,
        f"{no_ring}, with reduce_scatter=false or contiguous_gradients=false": not has_ring and not has_owners,
    }
    if not fix_applies(engine, "reduce_ring", obstacles, more_obstacles):
        return
    optimizer.reduces_to_owners = True
    no_stream = no_ring or _why_no_weight_stream(engine)
    streams_weights = engine._config.zero_overlay.overlap_gather and not no_stream
    bucket_size = optimizer.reduce_bucket_size
    state_terms(engine, "reduce_ring", bucket_size=bucket_size, overlap=has_ring, overlap_gather=streams_weights)
    if has_ring:
        budget = _attach_ring(engine, optimizer)
        report(engine, f"reduce_ring is on, with up to {budget / 1e6:,.0f} MB of gradients in flight")
        report_lost_gains(engine)
    else:
        report(
            engine, f"reduce_ring sends each gradient to its owner alone, and overlaps nothing because of {no_ring}"
        )
    if streams_weights:
        optimizer.weight_stream = WeightStream(engine.module, optimizer)
    elif engine._config.zero_overlay.overlap_gather:
        report(engine, f"overlap_gather is off because of {no_stream}")


def _why_no_ring(engine: Any, optimizer: Any) -> str | None:
    """Where ``overlap_comm`` is unset, overlap is on unless that could change what the script sees."""
    zero = engine._config._param_dict.get("zero_optimization")
    is_unset = not isinstance(zero, Mapping) or zero.get("overlap_comm") in (None, "auto")
    is_safe = optimizer.partition_gradients and not _forward_communicates(engine)
    if engine.pipeline_parallelism:
        return "pipeline parallelism"
    has_streams = not get_accelerator().is_synchronized_device()
    if not optimizer.overlap_comm and not (is_unset and is_safe):
        advice = " (true would run the reductions under backward)" if has_streams else ""
        return f"overlap_comm{' being unset' if is_unset else '=false'}{advice}"
    return None if has_streams else "a device with no streams"


def _why_no_weight_stream(engine: Any) -> str | None:
    if engine._config.hybrid_engine.enabled:
        return "the hybrid engine, whose kernels read the weights unseen"
    return "the collectives in forward" if _forward_communicates(engine) else None


def _forward_communicates(engine: Any) -> bool:
    """NCCL can deadlock when two communicators are busy at once, and the ranks' devices start them in other orders."""
    if engine.has_moe_layers or engine.mpu is not None or engine.sequence_parallel_size > 1:
        return True
    return any(isinstance(module, torch.nn.SyncBatchNorm) for module in engine.module.modules())


def _attach_ring(engine: Any, optimizer: Any) -> int:
    """Returns its budget."""
    dtype, user_bucket_size = optimizer._gradient_reduction_buffer_dtype(), optimizer.reduce_bucket_size
    budget, headroom = engine._config.zero_overlay.reduce_budget, None
    if budget is None:
        budget = get_accelerator().total_memory(get_accelerator().current_device()) // _DEVICE_SHARE
        headroom = Headroom((2 if optimizer.overlap_comm else 1) * user_bucket_size * dtype.itemsize)
    bucket_bytes = max(_BUCKET_BYTES, BATCH_BYTES_PER_RANK * dist.get_world_size(optimizer.dp_process_group))
    optimizer.reduce_bucket_size = min(user_bucket_size, bucket_bytes // dtype.itemsize)
    stream = optimizer.reduction_stream = communication_stream()
    ring = BufferRing(stream, slot_numel(optimizer), dtype, 2 * len(optimizer.ipg_buckets), budget, headroom)
    hooks = HookWatch(engine, optimizer, Consensus(optimizer.dp_process_group))
    tail = _tail(engine, optimizer, ring, headroom)
    optimizer.ring_reduction = RingReduction(optimizer, ring, tail, hooks, user_bucket_size)
    optimizer.overlap_comm = True
    engine.tput_timer.sync_current_stream = True  # or it would wait for the tail
    return int(budget)


def begin_ring_forward(optimizer: Any) -> None:
    """Call as the engine's forward begins."""
    if getattr(optimizer, "ring_reduction", None) is not None:
        optimizer.ring_reduction.hooks.begin_forward()


def _tail(engine: Any, optimizer: Any, ring: BufferRing, headroom: Headroom | None) -> Tail:
    if not optimizer.partition_gradients or optimizer.cpu_offload:
        return FixedTail(0)
    if _forward_communicates(engine):
        report(engine, "gains less, because forward has collectives of its own, which no reduction may run beside")
        return FixedTail(0)
    return FixedTail(ring.budget) if headroom is None else TailWatch(engine, ring, headroom.stock_bytes)
