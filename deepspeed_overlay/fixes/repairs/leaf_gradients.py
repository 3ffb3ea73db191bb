# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Reduces the gradients of a ZeRO-3 leaf module whose inputs need none.

DeepSpeed reduces a leaf's gradients in a backward hook. With no input to wait for, torch runs that hook before the
leaf's backward, when its weights are released and have no gradients yet. Such a leaf is left for the epilogue.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..common.released_gradients import set_gradient


def put_off_early_leaves(optimizer: Any) -> None:
    """Call once the optimizer has its hooks."""
    for handle, params in zip(optimizer._leaf_module_hooks, optimizer.leaf_parameters.values(), strict=True):
        hooks = handle.hooks_dict_ref()
        hooks[handle.id] = _unless_early(hooks[handle.id], params)


def reduce_early_leaves(optimizer: Any) -> None:
    """Call as the epilogue begins. It also finds a tied weight that got more gradient after its leaf's hook."""
    if optimizer.leaf_parameters:
        in_buckets = {param.ds_id for bucket in optimizer.ipg_buckets.values() for param in bucket.params}
        for params in optimizer.leaf_parameters.values():
            for param in params:
                if param.grad is not None and param.ds_id not in in_buckets:
                    optimizer.reduce_ready_partitions_and_remove_grads(param)


def _unless_early(reduce: Callable[..., None], params: Sequence[Any]) -> Callable[..., None]:
    def hook(module: Any, of_inputs: Sequence[torch.Tensor | None], of_outputs: Any) -> None:
        for param in params:
            if param.requires_grad and param.grad is None:
                set_gradient(param)  # an expert that only other ranks use must be reduced here too
        if any(gradient is not None for gradient in of_inputs):
            reduce(module, of_inputs, of_outputs)

    return hook
