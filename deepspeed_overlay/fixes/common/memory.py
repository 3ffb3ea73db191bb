# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Measures device memory. On CUDA the accelerator would flatten and sort every statistic to give one of them."""

import os

import torch
from deepspeed.accelerator import get_accelerator

from .settings import Share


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


def bytes_allowed(budget: int | Share) -> int:
    return int(device_bytes() * budget.fraction) if isinstance(budget, Share) else budget


class Headroom:
    """An estimate of the memory that can be taken for a while without raising the peak.

    It is the distance from the memory in use to the peak, less the largest rise between two measurements so far,
    since the job may rise as much again before the next one.
    """

    def __init__(self, known_rise: int = 0) -> None:
        self._largest_rise = known_rise
        self._allocated: int | None = None

    def measure(self, under: int | None = None, about_to_free: int = 0) -> int:
        """``under`` is the peak to stay under, if that isn't the allocator's."""
        allocated, peak = allocated_bytes()
        if self._allocated is not None:
            self._largest_rise = max(self._largest_rise, allocated - self._allocated)
        self._allocated = allocated - about_to_free
        return (peak if under is None else under) - self._allocated - self._largest_rise

    def pause(self) -> None:
        """Whatever is allocated until the next measurement doesn't count as a rise."""
        self._allocated = None
