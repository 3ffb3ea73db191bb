"""Measures one rank's losses, weights, peak memory and whole steps. The host waits for none in a timed step."""

import ctypes
import itertools
import re
import time
from pathlib import Path
from typing import Any

import torch

from ..fixes.common import memory
from . import WARM_UP_STEPS
from .weights import WeightWatch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


class Meter:
    """From its creation on. A step lasts from the end of one update to the end of the next."""

    def __init__(self, device: torch.device, warm_up: int = WARM_UP_STEPS) -> None:
        self._device, self._warm_up = device, warm_up
        self._losses: list[torch.Tensor] = []
        self._terms: list[list[tuple[torch.Tensor, bool]]] = [[]]  # of each step's loss, and whether each is divided
        self._weights: WeightWatch | None = None
        if device.type != "cuda":
            _set_malloc(mapped_from=2**16, trimmed_from=2**17)
        self._peak = 0 if reset_peak(device) else None
        self._ends = [self._now()]

    def add_loss(self, loss: torch.Tensor, unscaled: torch.Tensor | None = None, is_divided: bool = False) -> None:
        """``is_divided`` says that the script has divided by the accumulation, as transformers' Trainer does."""
        self._losses.append(_copy_of(loss))
        if loss.numel() == 1:  # an earlier stage of a pipeline passes its outputs
            term = self._losses[-1] if unscaled is None or unscaled is loss else _copy_of(unscaled)
            self._terms[-1].append((term, is_divided))

    def begin_update(self, engine: Any) -> None:
        """By the first update the script has loaded any checkpoint."""
        if self._weights is None:
            self._weights = WeightWatch(engine)

    def end_step(self) -> None:
        self._ends.append(self._now())
        self._terms.append([])
        step, on_gpu = len(self._ends) - 1, self._device.type == "cuda"
        if self._peak is not None and (on_gpu or step <= self._warm_up):
            self._peak = max(self._peak, peak_bytes(self._device) or 0)  # the script may reset it
        if not on_gpu and step == self._warm_up:
            reuse_host_memory()

    def results(self, engine: Any) -> dict[str, Any]:
        assert self._weights is not None
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        timed = itertools.pairwise(self._ends[self._warm_up :])
        return {
            "losses": [loss.item() for loss in self._losses],
            "step_losses": [_loss_of_a_step(terms) for terms in self._terms[:-1]],
            "peak_bytes": self._peak,
            "step_times": [b - a if isinstance(a, float) else a.elapsed_time(b) / 1e3 for a, b in timed],
            "weights": self._weights.results(engine),
            "has_the_fix": any(getattr(engine.optimizer, name, None) for name in ("reducer", "offloaded_update")),
        }

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def _copy_of(loss: torch.Tensor) -> torch.Tensor:
    return loss.detach().float().mean()


def _loss_of_a_step(terms: list[tuple[torch.Tensor, bool]]) -> float | None:
    """The mean of its micro-batches, whether the script divides them or DeepSpeed does."""
    return sum(loss.item() / (1 if is_divided else len(terms)) for loss, is_divided in terms) if terms else None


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
