# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides which parts of the fix a ZeRO-1/2 engine gets, and builds them."""

from collections.abc import Iterator
from typing import Any

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ..common.by_node import ByNode
from ..common.collectives import FLAT
from ..common.coverage import Obstacles, fix_applies, forward_communicates, overlap_setting
from ..common.engine_log import report, report_lost_gains
from ..common.nodes import choose_collectives
from ..common.packing import RANKS_OF_A_NODE
from ..common.rank_check import state_terms
from ..common.streams import communication_stream
from ..common.wait_clock import Cause
from ..diagnostics.first_steps import Remedy, watch_first_steps
from ..diagnostics.stall_watch import watch_for_stalls
from .accumulation import AccumulatedGradients
from .bucket_sender import BucketSender
from .buckets import list_weights
from .by_node_sender import ByNodeSender
from .deferred import DeferredReductions
from .host_copies import HostCopies
from .reduce_budget import ReduceBudget
from .reducer import Reducer
from .scheduler import BucketScheduler
from .speculative import Speculation
from .weight_gather import WeightGather

_DEVICE_SHARE = 16  # the "auto" budget is this fraction of the device
_BUCKET_BYTES = 128 * 2**20  # enough to fill a link; a larger bucket only leaves more to send when backward ends


def set_up_zero12(engine: Any, optimizer: Any, more_obstacles: Obstacles = ()) -> None:
    """Gives ``optimizer`` its reducer, unless something stands in the way. The log says which."""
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
    overlap = "off" if no_overlap else "asked for" if optimizer.overlap_comm else "by default"
    state_terms(engine, "reduce_ring", bucket_size=optimizer.reduce_bucket_size, overlap=overlap)
    by_node = choose_collectives(engine, optimizer.dp_process_group)
    budget = None if no_overlap else _make_budget(engine, optimizer, by_node)
    optimizer.reducer = _make_reducer(engine, optimizer, budget, by_node)
    if budget is not None:
        report(engine, f"reduce_ring is on, with up to {budget.nbytes / 1e6:,.0f} MB of gradients in flight")
        report_lost_gains(engine)
    else:
        halved = "reduce_ring sends each gradient to its owner alone"
        report(engine, f"{halved}, and overlaps nothing because of {no_overlap}")
    optimizer.weight_gather = WeightGather(optimizer, by_node or FLAT)
    watch_for_stalls(engine, optimizer.reducer.activity)
    watch_first_steps(engine, list(_remedies(engine, optimizer, not no_overlap)))


def begin_zero12_forward(optimizer: Any) -> None:
    """Call as the engine's forward begins."""
    if isinstance(optimizer, DeepSpeedZeroOptimizer) and optimizer.reducer is not None:
        optimizer.reducer.begin_forward()


def _make_reducer(engine: Any, optimizer: Any, budget: ReduceBudget | None, by_node: ByNode | None) -> Reducer:
    """With no ``budget``, nothing overlaps."""
    if not get_accelerator().is_synchronized_device():
        optimizer.reduction_stream = communication_stream()
    weights, overlaps, stock_bytes = list_weights(optimizer), budget is not None, _stock_bucket_bytes(optimizer)
    bucket_bytes = _bucket_bytes(optimizer, overlaps, by_node)
    accumulated = AccumulatedGradients(optimizer, HostCopies(optimizer, overlaps) if optimizer.cpu_offload else None)
    parts = optimizer, optimizer.reduction_stream, accumulated, budget
    sender = ByNodeSender(*parts, by_node, _waiting_bytes(optimizer, by_node)) if by_node else BucketSender(*parts)
    scheduler = BucketScheduler(weights, sender, bucket_bytes, stock_bytes)
    deferred = None if budget is None else _make_deferred_reductions(engine, optimizer, budget)
    speculation = None
    if overlaps and not optimizer.partition_gradients and not optimizer.overlap_comm:
        speculation = Speculation(engine, sum(weight.param.nbytes for weight in weights if weight.own), bucket_bytes)
    return Reducer(engine, optimizer, weights, scheduler, sender, accumulated, deferred, speculation)


def _bucket_bytes(optimizer: Any, overlaps: bool, by_node: ByNode | None) -> int:
    """Across nodes a flat call pays a latency for every rank, which only the user's whole bucket may repay.

    We hold up to three buckets: gradients, their concatenation, and one in flight. Stock does so with
    ``overlap_comm``.
    """
    stock_bytes = _stock_bucket_bytes(optimizer)
    largest = stock_bytes // 2 if overlaps and not optimizer.overlap_comm else stock_bytes
    has_long_rings = by_node is None and dist.get_world_size(optimizer.dp_process_group) > RANKS_OF_A_NODE
    return max(largest * has_long_rings, min(stock_bytes, _BUCKET_BYTES))


def _stock_bucket_bytes(optimizer: Any) -> int:
    return int(optimizer.reduce_bucket_size * optimizer._gradient_reduction_buffer_dtype().itemsize)


def _waiting_bytes(optimizer: Any, by_node: ByNode | None) -> int:
    """What stock's bucket holds beyond ours. See Note [Both directions at once]."""
    return max(0, _stock_bucket_bytes(optimizer) - _BUCKET_BYTES) if by_node and by_node.nodes == 2 else 0


def _make_budget(engine: Any, optimizer: Any, by_node: ByNode | None) -> ReduceBudget:
    engine.tput_timer.sync_current_stream = True  # or the timer would wait for the reductions
    if (nbytes := engine._config.zero_overlay.reduce_budget) is not None:
        return ReduceBudget(nbytes)
    share = get_accelerator().total_memory(get_accelerator().current_device()) // _DEVICE_SHARE
    stock_bytes = (2 if optimizer.overlap_comm else 1) * _stock_bucket_bytes(optimizer)
    largest_gradient_bytes = max(param.nbytes for group in optimizer.bit16_groups for param in group)
    return ReduceBudget(share, stock_bytes - _waiting_bytes(optimizer, by_node), largest_gradient_bytes)


def _make_deferred_reductions(engine: Any, optimizer: Any, budget: ReduceBudget) -> DeferredReductions | None:
    if not optimizer.partition_gradients or optimizer.cpu_offload:
        return None
    if forward_communicates(engine):
        report(engine, "gains less, because forward has collectives of its own, which no reduction may run beside")
        return None
    return DeferredReductions(engine, budget)


def _remedies(engine: Any, optimizer: Any, overlaps: bool) -> Iterator[Remedy]:
    if not (overlaps or engine.pipeline_parallelism or get_accelerator().is_synchronized_device()):
        yield Remedy(Cause.GRADIENTS, '"overlap_comm": true')
    is_plain = not (optimizer.cpu_offload or optimizer.use_separate_grad_accum or engine.has_moe_layers)
    if optimizer.partition_gradients and engine.gradient_accumulation_steps() > 1 and is_plain:
        whole_gradient = sum(flat.nbytes for flat in optimizer.bit16_groups_flat)
        yield Remedy(Cause.GRADIENTS, '"stage": 1, which reduces once a step', 2 * whole_gradient)


def _why_no_overlap(engine: Any, optimizer: Any) -> str | None:
    """Where ``overlap_comm`` is unset, overlap is on unless that could change what the script sees."""
    is_unset = overlap_setting(engine) is None
    is_safe = (optimizer.partition_gradients or _can_speculate(optimizer)) and not forward_communicates(engine)
    if engine.pipeline_parallelism:
        return "pipeline parallelism"
    has_streams = not get_accelerator().is_synchronized_device()
    if not optimizer.overlap_comm and not (is_unset and is_safe):
        advice = " (true would run the reductions under backward)" if has_streams else ""
        return f"overlap_comm{' being unset' if is_unset else '=false'}{advice}"
    return None if has_streams else "a device with no streams"


def _can_speculate(optimizer: Any) -> bool:
    """That needs DeepSpeed's hooks, and reduced gradients that can be dropped. See Note [Speculative reductions]."""
    return bool(optimizer._grad_acc_hooks) and not (optimizer.cpu_offload or optimizer.use_grad_accum_attribute)
