# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides whether an optimizer gets the offloaded update, and builds its parts."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ..common import upstream_state
from ..common.coverage import settings_in_the_way
from ..common.engine_log import report
from ..common.settings import switched_off
from . import pinned
from .device_state import DeviceState
from .device_sums import DeviceSums
from .gradients import HostGradients
from .pieces import PiecewiseAdam
from .update import OffloadedUpdate


def set_up_offload(engine: Any, optimizer: Any, obstacle: str | None = None) -> None:
    """Call after the stage's own set-up. ``obstacle`` is from a caller that knows more about this DeepSpeed."""
    if switched_off() or not _offloads_to_cpu_adam(engine, optimizer):
        return
    is_zero3 = type(optimizer) is DeepSpeedZeroOptimizer_Stage3
    masters = optimizer.fp32_partitioned_groups_flat if is_zero3 else optimizer.single_partition_of_fp32_groups
    obstacles = {
        "reduce_ring being off": not is_zero3 and optimizer.reducer is None,
        **dict.fromkeys(settings_in_the_way(engine, "event_release") if is_zero3 else (), True),
        "an offload ratio below 1": is_zero3 and optimizer.partial_offload != 1,
        "NVMe offload": is_zero3 and any(flat is None for flat in optimizer.fp16_partitioned_groups_flat),
        "master weights that aren't fp32": any(master.dtype is not torch.float32 for master in masters),
        "torch's GradScaler": getattr(optimizer, "torch_autocast_gradscaler", None) is not None,
    }
    if obstacle := obstacle or next(filter(obstacles.__getitem__, obstacles), None):
        report(engine, f"keeps DeepSpeed's offloaded update, because of {obstacle}")
        return
    is_pinned = optimizer.offload_optimizer_pin_memory if is_zero3 else optimizer.cpu_offload_pin_memory
    buffers = _zero3_buffers(optimizer) if is_zero3 else _zero12_buffers(optimizer, is_pinned)
    for master in masters if is_zero3 and is_pinned else ():  # older releases leave ZeRO-3's unpinned
        if pinned.is_worth_pinning(master.nbytes) and not get_accelerator().is_pinned(master.data):
            master.data = pinned.pin(master.data)
    largest_numel = max(master.numel() for master in masters)
    pieces = PiecewiseAdam(optimizer.optimizer, largest_numel, is_zero3 and bool(optimizer.offload_param))
    views = functools.partial(_views_of_the_state, [] if is_zero3 else optimizer.bit16_groups)
    sums = DeviceSums(engine, optimizer, buffers, is_zero3)
    device_state = DeviceState(optimizer.optimizer, views, pieces.chunk_numel, sums)
    copies = None if is_zero3 else optimizer.reducer.host_copies
    gradients = HostGradients(optimizer, buffers, is_pinned, sums, copies)
    optimizer.offloaded_update = OffloadedUpdate(optimizer.optimizer, gradients, pieces, device_state, is_pinned)
    if not is_zero3:
        optimizer.offloaded_update.wrap_gradient_views(optimizer)
    report(engine, f"offload_update is on{'' if is_pinned else ', and with pin_memory the device would help'}")


def _offloads_to_cpu_adam(engine: Any, optimizer: Any) -> bool:
    """Any other optimizer keeps DeepSpeed's update, and so does a subclass."""
    if type(optimizer) not in (DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3):
        return False
    return type(optimizer.optimizer) is DeepSpeedCPUAdam and bool(engine.zero_cpu_offload())


def _views_of_the_state(zero12_groups: list[list[Any]]) -> Iterator[torch.Tensor]:
    """Those through which ``safe_get_*`` and ``safe_set_*`` reach it. ZeRO-3 makes its views as it needs them."""
    for group in zero12_groups:
        for fragment in filter(None, (param._hp_mapping for param in group)):
            yield from (fragment.hp_fragment, *(fragment.optim_fragment or {}).values())


def _zero12_buffers(optimizer: Any, is_pinned: bool) -> Mapping[Any, torch.Tensor]:
    """Gives each master partition one 16-bit buffer, for its gradient and for accumulating it."""
    getattr(optimizer, "param_buffer_of_bit16_for_cpu_offload_groups", []).clear()  # only DeepSpeed's copy needs them
    dtypes = {optimizer.dtype, optimizer.gradient_accumulation_dtype, optimizer._gradient_reduction_buffer_dtype()}
    if len(dtypes) > 1 or optimizer.dtype is torch.float32:
        return {}
    masters = optimizer.single_partition_of_fp32_groups
    buffers = {master: pinned.zeros(master.numel(), optimizer.dtype, is_pinned) for master in masters}
    upstream_state.keep_host_sums_in(optimizer, list(buffers.values()))
    return buffers


def _zero3_buffers(optimizer: Any) -> Mapping[Any, torch.Tensor]:
    """DeepSpeed's accumulation buffer is on the host already, in the order of the master weights."""
    buffers = {}
    for master, params in zip(optimizer.fp32_partitioned_groups_flat, optimizer.fp16_groups, strict=True):
        sums = upstream_state.gradient_partitions(optimizer, [param.ds_id for param in params])
        if {own.dtype for own in sums} in ({torch.bfloat16}, {torch.float16}):
            buffers[master] = sums[0].as_strided((master.numel(),), (1,))
    return buffers
