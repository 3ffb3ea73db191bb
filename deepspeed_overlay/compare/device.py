"""Finds the device to train on, and measures its peak memory."""

import ctypes
import os
import re
from pathlib import Path

import torch

from .job import Machine

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def find_machine() -> Machine:
    if os.environ.get("DS_ACCELERATOR") == "cpu" or not torch.cuda.is_available():
        return Machine(cards=0)
    return Machine(
        torch.cuda.device_count(), torch.cuda.get_device_name(0), torch.cuda.get_device_capability(0) >= (8,)
    )


def reset_peak(device: torch.device) -> bool:
    """Returns whether the peak can be measured from here on."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # also takes back what record_stream withheld
        torch.cuda.reset_peak_memory_stats(device)
        return True
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def peak_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        return int(torch.cuda.memory_stats(device)["active_bytes.all.peak"])
    match = re.search(r"^VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return int(match[1]) * 1024 if match else None


def reuse_host_memory() -> None:
    """Undo the low ``MALLOC_MMAP_THRESHOLD_`` that a peak on the CPU needs. Its page faults would be timed."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**30)
