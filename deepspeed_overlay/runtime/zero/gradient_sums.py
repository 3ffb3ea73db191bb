# SPDX-License-Identifier: Apache-2.0
"""Adds reduced ZeRO-3 gradients to this rank's sums, a whole batch in one kernel where it can."""

from typing import Any

import torch

from . import upstream_state


def add_to_sums(optimizer: Any, params: list[Any], parts: list[torch.Tensor]) -> None:
    """As ``partition_grads``, which goes weight by weight, and is left offload, padding and mixed batches."""
    begun = upstream_state.sums_begun(optimizer)
    usual = not optimizer.offload_optimizer and "partition_grads" not in vars(optimizer)
    ids = [param.ds_id for param in params if 0 < param.ds_numel == param.ds_numel_aligned]
    if begun is None or not usual or len(ids) < len(params) or not (begun.isdisjoint(ids) or begun.issuperset(ids)):
        optimizer.partition_grads(params, parts)
        return
    sums, adds = upstream_state.gradient_sums(optimizer, ids), ids[0] in begun  # else they are the last step's
    if len(ids) == 1:  # every large gradient, which could overflow the batched kernels (pytorch#156261)
        (sums[0].add_ if adds else sums[0].copy_)(parts[0])
    else:
        (torch._foreach_add_ if adds else torch._foreach_copy_)(sums, parts)
    begun.update(ids)
