# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The allocator's counts. On CUDA the accelerator would flatten and sort every statistic to give one."""

import os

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


def device_bytes() -> int:
    """On a CPU, this rank's part of the host's memory."""
    accelerator = get_accelerator()
    total = int(accelerator.total_memory(accelerator.current_device()))
    if accelerator.device_name() == "cpu":  # torchrun's name for it, and the deepspeed launcher's
        total //= int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    return total
