# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The allocator's counts. On CUDA the accelerator would flatten and sort every statistic to give one."""

import torch
from deepspeed.accelerator import get_accelerator


def allocated_bytes() -> tuple[int, int]:
    """Now, and at the peak."""
    if get_accelerator().device_name() == "cuda":
        counts = torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]  # only CUDA has it #ignore-cuda
        return counts["current"], counts["peak"]
    stats = get_accelerator().memory_stats()
    return stats.get("allocated_bytes.all.current", 0), stats.get("allocated_bytes.all.peak", 0)


def peak_bytes() -> int:
    """With what is freed but not yet reusable. On a CPU it is the largest resident size that anyone has asked for."""
    if get_accelerator().device_name() == "cuda":
        return int(torch.cuda.memory_stats_as_nested_dict()["active_bytes"]["all"]["peak"])  # as above #ignore-cuda
    return int(get_accelerator().max_memory_allocated())
