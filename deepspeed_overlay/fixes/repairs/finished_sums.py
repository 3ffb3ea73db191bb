# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets a further ZeRO-1/2 backward add to the gradients that a step's last backward has reduced.

After that backward DeepSpeed may forget its running sum, so the next backward would replace the step's gradients. With
sums in another dtype it also leaves the reduced gradient in ``grad_accum``, where the next backward reduces it again.
"""

from typing import Any

import torch

Sums = dict[int, list[torch.Tensor]]  # by parameter group


def note_zeroed_gradients(optimizer: Any) -> None:
    """Call in ``zero_grad``. The next backward then replaces the finished sums, as it does in torch."""
    optimizer._replaces_finished_sums = True


def take_finished_sums(optimizer: Any) -> Sums:
    """Call as a backward's epilogue begins. Takes the step's gradients wherever no running sum includes them."""
    finished = {
        group: sums
        for group, sums in optimizer.averaged_gradients.items()
        if sums is not None
        and optimizer.all_grad_tensors.get(group) is None
        and not optimizer._use_compact_grad_partition_buffer(group)
    }
    optimizer.averaged_gradients.update(dict.fromkeys(finished))
    return {} if vars(optimizer).get("_replaces_finished_sums") else finished


def add_finished_sums(optimizer: Any, finished: Sums) -> None:
    """Call as that epilogue ends."""
    optimizer._replaces_finished_sums = False
    for group, sums in finished.items():
        if (newer := optimizer.averaged_gradients[group]) is not None:
            for total, gradient in zip(sums, newer, strict=True):
                total.add_(gradient)
        optimizer.averaged_gradients[group] = sums
    for params in optimizer.bit16_groups if optimizer.use_grad_accum_attribute else ():
        for param in params:
            param.grad_accum = None
