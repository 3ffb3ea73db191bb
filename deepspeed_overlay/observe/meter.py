"""Measures one rank's losses, peak memory and whole steps, and makes the host wait for none of them."""

import ctypes
import itertools
import re
import time
from pathlib import Path
from typing import Any

import torch

from ..fixes.common import memory
from . import WARM_UP_STEPS

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


class Meter:
    """From its creation on. A step lasts from the end of one update to the end of the next."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._losses: list[torch.Tensor] = []
        if device.type != "cuda":
            _set_malloc(mapped_from=2**16, trimmed_from=2**17)
        self._peak = 0 if reset_peak(device) else None
        self._ends = [self._now()]

    def add_loss(self, loss: torch.Tensor) -> None:
        self._losses.append(loss.detach().float().mean())

    def end_step(self) -> None:
        self._ends.append(self._now())
        step, on_gpu = len(self._ends) - 1, self._device.type == "cuda"
        if self._peak is not None and (on_gpu or step <= WARM_UP_STEPS):
            self._peak = max(self._peak, peak_bytes(self._device) or 0)  # the script may reset it
        if not on_gpu and step == WARM_UP_STEPS:
            reuse_host_memory()

    def results(self) -> dict[str, Any]:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        timed = itertools.pairwise(self._ends[WARM_UP_STEPS:])
        return {
            "losses": [loss.item() for loss in self._losses],
            "peak_bytes": self._peak,
            "step_times": [b - a if isinstance(a, float) else a.elapsed_time(b) / 1e3 for a, b in timed],
        }

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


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
        return memory.peak_bytes()
    match = re.search(r"^VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return int(match[1]) * 1024 if match else None


def reuse_host_memory() -> None:
    """Undo the low threshold that a peak on the CPU needs. Its page faults would be timed."""
    _set_malloc(mapped_from=2**25, trimmed_from=2**30)


def _set_malloc(mapped_from: int, trimmed_from: int) -> None:
    """glibc unmaps a mapped block when it is freed, so that resident memory follows what is live."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, mapped_from)
        mallopt(_M_TRIM_THRESHOLD, trimmed_from)
