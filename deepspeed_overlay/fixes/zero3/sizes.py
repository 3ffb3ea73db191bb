# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Chooses how far ZeRO-3 prefetches and how large its buckets and groups are, from the model and the user's config."""

from collections.abc import Iterable
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from ..common.collectives import can_coalesce, least_coalesced_bytes
from ..common.packing import RANKS_OF_A_NODE
from ..common.sharded_params import gathered_bytes
from .plan.buckets import BucketPlanner, Gradient
from .plan.prefetch import Limits, auto_prefetch_bytes
from .registry import ParamRegistry

# Below this much per rank a collective is mostly latency, so smaller tensors share one.
_BATCH_BYTES_PER_RANK = 4 * 2**20


def choose_limits(engine: Any, offload: Any) -> Limits:
    """``offload`` is DeepSpeed's ``DeepSpeedZeRoOffload``, which holds the user's ceilings."""
    model = engine.module
    element_size = max(model.parameters(), key=gathered_bytes).ds_tensor.element_size()
    max_live_bytes = offload._max_available_parameters_in_numel * element_size
    block_bytes = _block_bytes(model)
    module_bytes = [_bytes_of(module.parameters(recurse=False)) for module in model.modules()]
    typical_bytes = min(auto_prefetch_bytes(module_bytes), block_bytes)
    prefetch_bytes = engine._config.zero_overlay.prefetch_budget
    if prefetch_bytes is None:
        prefetch_bytes = max(typical_bytes, offload._prefetch_bucket_sz * element_size)
    prefetch_bytes = min(prefetch_bytes, max_live_bytes) if offload._prefetch_bucket_sz else 0
    message_bytes = _BATCH_BYTES_PER_RANK * dist.get_world_size()
    if prefetch_bytes:
        message_bytes = min(message_bytes, prefetch_bytes // 2)
    # A dense block is a little more than its three largest modules. One of many experts is too much to hold at once.
    group_bytes = min(block_bytes, 3 * min(typical_bytes, prefetch_bytes) // 2, max_live_bytes // 2)
    if engine.zero_allgather_sequential():
        message_bytes = group_bytes = 0
    return Limits(
        prefetch_bytes,
        message_bytes,
        max(prefetch_bytes, typical_bytes),
        offload._max_available_parameters_in_numel,
        offload._max_reuse_distance_in_numel,
        offload._prefetch_bucket_sz,
        group_bytes,
    )


def make_bucket_planner(optimizer: Any, params: ParamRegistry, limits: Limits) -> BucketPlanner:
    def gradient_of(ds_id: int) -> Gradient:
        param = params[ds_id]
        kind = optimizer.get_param_comm_dtype(param), param.ds_process_group
        return Gradient(ds_id, param.ds_numel, param.ds_numel * param.dtype.itemsize, kind)

    ranks, element_size = dist.get_world_size(optimizer.dp_process_group), optimizer.communication_data_type.itemsize
    if ranks > RANKS_OF_A_NODE:  # every call pays the ring's latency, so a block's gradients are copied into one
        small_bytes = message_bytes = launch_bytes = max(limits.launch_bytes, limits.message_bytes)
    else:
        # A message is a copy, so it stays well under one block of the model.
        message_bytes = min(_BATCH_BYTES_PER_RANK * ranks, limits.outlier_bytes // 2)
        # A block's gradients go in two launches. In one, all of them would be held beside the block's weights.
        small_bytes, launch_bytes = least_coalesced_bytes(), 2 * limits.group_bytes // 3
    message_numel = min(optimizer.reduce_bucket_size, message_bytes // element_size)
    if not can_coalesce(torch.device(get_accelerator().current_device_name())):
        return BucketPlanner(gradient_of, message_numel, message_numel, launch_bytes=0)
    return BucketPlanner(gradient_of, min(message_numel, small_bytes // element_size), message_numel, launch_bytes)


def _bytes_of(params: Iterable[Any]) -> int:
    """A model may hide some weights from DeepSpeed, by leaving them out of ``named_parameters``."""
    return sum(gathered_bytes(param) for param in params if hasattr(param, "ds_id"))


def _block_bytes(model: Any) -> int:
    """The size of the largest block in the list that makes up most of the model, or of the model if there is none."""

    def size(module: Any) -> int:
        return _bytes_of(module.parameters())

    whole = size(model)
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)]
    stacks = [stack for stack in lists if 2 * size(stack) > whole]
    return max(map(size, stacks[-1].children()), default=whole) if stacks else whole
