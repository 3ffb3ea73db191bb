# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides which parts of the fix a ZeRO-1/2 engine gets, and with which sizes."""

from collections.abc import Iterator
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ..common.coverage import Obstacles, fix_applies, overlap_setting
from ..common.engine_log import report, report_lost_gains
from ..common.first_steps import Remedy, watch_first_steps
from ..common.hook_watch import HookWatch
from ..common.rank_check import state_terms
from ..common.stall_watch import watch_for_stalls
from ..common.streams import BATCH_BYTES_PER_RANK, communication_stream
from ..common.wait_clock import Cause
from .buckets import Weight, list_weights
from .headroom import Headroom
from .host_copies import HostCopies
from .in_flight import InFlight
from .reduction import RingReduction
from .sender import Sender
from .sums import Sums
from .tail import Tail, TailWatch, WholeTail
from .trial import Trial
from .weight_stream import WeightStream
from .wire import Wire

_DEVICE_SHARE = 16  # the "auto" budget is this fraction of the device
_BUCKET_BYTES = 128 * 2**20  # enough to fill a link; a larger bucket only leaves more to send when backward ends


def attach_ring_reduction(engine: Any, optimizer: Any, more_obstacles: Obstacles = ()) -> None:
    if not isinstance(optimizer, DeepSpeedZeroOptimizer):
        return
    obstacles = {
        type(optimizer).__name__: type(optimizer) is not DeepSpeedZeroOptimizer,
        "weights of several dtypes": any(flat.dtype != optimizer.dtype for flat in optimizer.bit16_groups_flat),
        "experts with contiguous_gradients=false": engine.has_moe_layers and not optimizer.contiguous_gradients,
    }
    if not fix_applies(engine, "reduce_ring", obstacles, more_obstacles):
        return
    no_overlap = _why_no_overlap(engine, optimizer)
    no_stream = no_overlap or _why_no_weight_stream(engine)
    streams_weights = engine._config.zero_overlay.overlap_gather and not no_stream
    bucket_size, overlaps = optimizer.reduce_bucket_size, no_overlap is None
    state_terms(engine, "reduce_ring", bucket_size=bucket_size, overlap=overlaps, overlap_gather=streams_weights)
    if (in_flight := _attach_reduction(engine, optimizer, list_weights(optimizer), overlaps)) is not None:
        report(engine, f"reduce_ring is on, with up to {in_flight.budget / 1e6:,.0f} MB of gradients in flight")
        report_lost_gains(engine)
    else:
        halved = "reduce_ring sends each gradient to its owner alone"
        report(engine, f"{halved}, and overlaps nothing because of {no_overlap}")
    if engine._config.zero_overlay.memory_budget is not None:
        report(engine, "has no use for memory_budget, since all of its weights are always gathered")
    if streams_weights:
        optimizer.weight_stream = WeightStream(engine.module, optimizer)
    elif engine._config.zero_overlay.overlap_gather:
        report(engine, f"overlap_gather is off because of {no_stream}")
    watch_first_steps(engine, list(_remedies(engine, optimizer, overlaps, can_stream=not no_stream)))


def _remedies(engine: Any, optimizer: Any, overlaps: bool, can_stream: bool) -> Iterator[Remedy]:
    if not (overlaps or engine.pipeline_parallelism or get_accelerator().is_synchronized_device()):
        yield Remedy(Cause.GRADIENTS, '"overlap_comm": true')
    is_plain = not (optimizer.cpu_offload or optimizer.use_separate_grad_accum or engine.has_moe_layers)
    if optimizer.partition_gradients and engine.gradient_accumulation_steps() > 1 and is_plain:
        whole_gradient = sum(flat.nbytes for flat in optimizer.bit16_groups_flat)
        yield Remedy(Cause.GRADIENTS, '"stage": 1, which reduces once a step', 2 * whole_gradient)
    if can_stream and optimizer.weight_stream is None:
        yield Remedy(Cause.WEIGHTS, '"zero_overlay": {"overlap_gather": true}, if its limits suit the script')


def _why_no_overlap(engine: Any, optimizer: Any) -> str | None:
    """Where ``overlap_comm`` is unset, overlap is on unless that could change what the script sees."""
    is_unset = overlap_setting(engine) is None
    is_safe = (optimizer.partition_gradients or _can_send_on_trial(optimizer)) and not _forward_communicates(engine)
    if engine.pipeline_parallelism:
        return "pipeline parallelism"
    has_streams = not get_accelerator().is_synchronized_device()
    if not optimizer.overlap_comm and not (is_unset and is_safe):
        advice = " (true would run the reductions under backward)" if has_streams else ""
        return f"overlap_comm{' being unset' if is_unset else '=false'}{advice}"
    return None if has_streams else "a device with no streams"


def _can_send_on_trial(optimizer: Any) -> bool:
    """It takes DeepSpeed's hooks, and sums that can be thrown away. See Note [Sent on trial]."""
    return bool(optimizer._grad_acc_hooks) and not (optimizer.cpu_offload or optimizer.use_grad_accum_attribute)


def _why_no_weight_stream(engine: Any) -> str | None:
    if engine._config.hybrid_engine.enabled:
        return "the hybrid engine, whose kernels read the weights unseen"
    return "the collectives in forward" if _forward_communicates(engine) else None


def _forward_communicates(engine: Any) -> bool:
    """NCCL can deadlock when two communicators are busy at once, and the ranks' devices start them in other orders."""
    if engine.has_moe_layers or engine.mpu is not None or engine.sequence_parallel_size > 1:
        return True
    return any(isinstance(module, torch.nn.SyncBatchNorm) for module in engine.module.modules())


def _attach_reduction(engine: Any, optimizer: Any, weights: list[Weight], overlaps: bool) -> InFlight | None:
    stock_bucket_bytes = optimizer.reduce_bucket_size * optimizer._gradient_reduction_buffer_dtype().itemsize
    enough_bytes = max(_BUCKET_BYTES, BATCH_BYTES_PER_RANK * dist.get_world_size(optimizer.dp_process_group))
    if not get_accelerator().is_synchronized_device():
        optimizer.reduction_stream = communication_stream()
    in_flight = tail = None
    if overlaps:
        in_flight, tail = _bounds(engine, optimizer, (2 if optimizer.overlap_comm else 1) * stock_bucket_bytes)
        engine.tput_timer.sync_current_stream = True  # or it would wait for the tail
    sums = Sums(optimizer, HostCopies(optimizer, overlaps) if optimizer.cpu_offload else None)
    wire = Wire(optimizer, optimizer.reduction_stream, sums, in_flight)
    sender = Sender(weights, wire, min(stock_bucket_bytes, enough_bytes), stock_bucket_bytes)
    hooks = HookWatch(engine, optimizer)
    trial = None
    if overlaps and not optimizer.partition_gradients and not optimizer.overlap_comm:
        trial = Trial(engine, sum(weight.param.nbytes for weight in weights if weight.own), sender.bucket_bytes)
    optimizer.ring_reduction = RingReduction(engine, optimizer, weights, sender, wire, sums, hooks, tail, trial)
    watch_for_stalls(engine, optimizer.ring_reduction.activity)
    return in_flight


def _bounds(engine: Any, optimizer: Any, stock_bytes: int) -> tuple[InFlight, Tail | None]:
    """On what is in flight in backward, and under the next forward. Stock holds ``stock_bytes`` of buckets."""
    if (budget := engine._config.zero_overlay.reduce_budget) is None:
        share = get_accelerator().total_memory(get_accelerator().current_device()) // _DEVICE_SHARE
        in_flight = InFlight(share, Headroom(stock_bytes))
    else:
        in_flight = InFlight(budget)
    if not optimizer.partition_gradients or optimizer.cpu_offload:
        return in_flight, None
    if _forward_communicates(engine):
        report(engine, "gains less, because forward has collectives of its own, which no reduction may run beside")
        return in_flight, None
    return in_flight, TailWatch(engine, in_flight, stock_bytes) if budget is None else WholeTail(in_flight)


def begin_ring_forward(optimizer: Any) -> None:
    """Call as the engine's forward begins."""
    if getattr(optimizer, "ring_reduction", None) is not None:
        optimizer.ring_reduction.begin_forward()
