# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Reaches the state that DeepSpeed's releases keep in different ways. Call these through the module."""

from typing import Any

ADAM_RECOMPUTES_A_REPEATED_STEP = False  # whether CPU Adam computes the betas' powers anew for a step's second call
CONTEXT_DEPTH = "_ds_z3_gathered_param_context_depth"
GRADIENT_PARTITIONS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"
HOOKS_PER_BACKWARD = 1  # that engine.backward() puts on the loss
SHOWS_GRADIENTS_MID_STEP = False  # whether a script can read ZeRO-2's gradients between the micro-batches of a step


def at_boundary(optimizer: Any) -> bool:
    """Whether this backward is the last of its step."""
    return bool(optimizer.is_gradient_accumulation_boundary())


def mark_boundary(optimizer: Any, is_last: bool) -> None:
    optimizer.set_gradient_accumulation_boundary(is_last)


def held_by_user(param: Any) -> bool:
    """Whether ``param`` is inside ``GatheredParameters``."""
    return bool(getattr(param, CONTEXT_DEPTH, 0))


def is_quantized(param: Any) -> bool:
    return hasattr(param.ds_tensor, "ds_quant_scale") or hasattr(param.ds_secondary_tensor, "ds_quant_scale")


def take_over_gradients(optimizer: Any) -> None:
    """Frees what only the ZeRO-3 optimizer's own way of reducing needs."""
    for bucket in optimizer.ipg_buckets.values():
        bucket.buffer = None


def gradient_partitions(optimizer: Any, ds_ids: list[int]) -> list[Any]:
    """This rank's partitions of those ZeRO-3 weights' gradients."""
    by_id = getattr(optimizer, GRADIENT_PARTITIONS)
    return [by_id[ds_id] for ds_id in ds_ids]


def ids_with_gradients(optimizer: Any) -> set[int] | None:
    """The ZeRO-3 optimizer's own record of the weights that have had a gradient in this step, if it goes by one."""
    begun: set[int] = optimizer._offload_boundary_param_ids
    return begun


def keep_host_sums_in(optimizer: Any, buffers: list[Any]) -> None:
    """Gives an offloaded ZeRO-1/2 optimizer each group's memory for the sums between a step's micro-batches."""
    optimizer.accumulated_grads_in_cpu = buffers


def ids_with_host_sums(optimizer: Any) -> set[int] | None:
    """Offloaded ZeRO-1/2's weights with a gradient in this step. None where it doesn't zero gradients after a step."""
    begun: set[int] = optimizer._offload_accumulated_param_ids
    return begun


def is_in_the_accumulator(optimizer: Any, param_id: int) -> bool:
    """Whether ZeRO-1/2 has put this weight's sum in its accumulation buffer, and not only in the master's gradient."""
    return param_id not in optimizer._offload_partition_only_param_ids
