# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps an offloaded optimizer's gradients on the host in the dtype in which they were summed.

Note [Narrow gradients]
    DeepSpeed widens a 16-bit gradient to fp32 before it crosses to the host, which adds nothing to it. So the
    ``.grad`` of each master partition is given 16-bit memory, and the update widens and scales it piece by piece. A
    script can set a gradient to any fp32 value, and finds it scaled after a step. So the first time that a script asks
    for a gradient, all of them go back to fp32 for good.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from ..common.torch_private import in_backward, version_of
from . import pinned


class HostGradients:
    """The gradients of one optimizer's master partitions, and the factor by which the latest step scales them."""

    def __init__(self, narrow: Mapping[Any, torch.Tensor], is_pinned: bool) -> None:
        """``narrow`` has the 16-bit memory for each master partition that can do with it."""
        self._narrow = dict(narrow)
        self._is_pinned = is_pinned
        self._factor = 1.0
        self._versions_at_step: list[int] = []
        for master, memory in narrow.items():
            master.grad.data = memory

    def scale(self, gradient: torch.Tensor, scale_in_place: Callable[[], object]) -> None:
        """``scale_in_place`` is DeepSpeed's unscaling and clipping. For a narrow gradient it is given a 1 to scale."""
        if gradient.dtype is torch.float32:
            scale_in_place()
            return
        memory, gradient.data = gradient.data, torch.ones(1, dtype=torch.float32, device="cpu")
        try:
            scale_in_place()
            self._factor = gradient.item()
        finally:
            gradient.data = memory

    def factor_for(self, master: Any) -> float:
        """By which the update has yet to multiply this partition's gradient."""
        return self._factor if master in self._narrow else 1.0

    def begin_step(self) -> None:
        self._factor = 1.0

    def end_step(self) -> None:
        self._versions_at_step = self._versions()

    def widen(self) -> None:
        """See Note [Narrow gradients]. During a backward they are still arriving, and stay where they are."""
        if not self._narrow or in_backward():
            return
        get_accelerator().synchronize()  # the last of them may still be on their way
        factor = self._factor if self._versions() == self._versions_at_step else 1.0
        for master in list(self._narrow):
            wide = pinned.zeros(master.numel(), torch.float32, self._is_pinned)
            master.grad.data = wide.copy_(master.grad).mul_(factor)
            del self._narrow[master]

    def _versions(self) -> list[int]:
        return [version_of(tensor) for master, memory in self._narrow.items() for tensor in (master.grad, memory)]


class GradientFragments(list[slice]):
    """Stands in for DeepSpeed's views of a ZeRO-1/2 partition's gradient, through which a script reads and sets it."""

    def __init__(self, views: Iterable[torch.Tensor], master: Any, gradients: HostGradients) -> None:
        super().__init__(slice(view.storage_offset(), view.storage_offset() + view.numel()) for view in views)
        self._master = master
        self._gradients = weakref.ref(gradients)  # a weight refers to this list, and doesn't keep its optimizer

    def __getitem__(self, index: Any) -> Any:
        if (gradients := self._gradients()) is not None:
            gradients.widen()
        return self._master.grad[super().__getitem__(index)]
