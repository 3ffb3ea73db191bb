# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Notices the changes to a block that its trial can't foresee, and after which its recomputation would matter.

Fused kernels and writes through ``.data`` leave a tensor's version alone, so the numbers are compared too.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..common.torch_private import version_of
from .products import fingerprint

_SAMPLE_NUMEL = 512  # of each weight, since reading all of them would cost much of what the budget saves

Modules = Sequence[torch.nn.Module]
"""A block, and then all the modules inside it."""


def has_numbers(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta


class BufferWatch:
    """A block's buffers before a forward. They may begin to change after a warm-up, as an observer's ranges do."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._before = self._fingerprints()

    def have_changed(self) -> bool:
        """The host waits for the device, if the block has buffers."""
        before, after = self._before, self._fingerprints()
        return before.keys() != after.keys() or not all(torch.equal(before[key], after[key]) for key in before)

    def _fingerprints(self) -> dict[tuple[int, int], torch.Tensor]:
        buffers = [buffer for module in self._modules for buffer in module._buffers.values() if buffer is not None]
        readable = (buffer for buffer in buffers if has_numbers(buffer) and not buffer.is_inference())
        return {(id(buffer), version_of(buffer)): fingerprint(buffer) for buffer in readable}


class WeightSample:
    """The versions of a block's weights at one moment, and some of their numbers."""

    @torch.no_grad()
    def __init__(self, params: Sequence[Any]) -> None:
        self.params = params
        self._versions = list(map(version_of, params))
        tensors = [getattr(param, "ds_tensor", param) for param in params]
        flats = [t if t.dim() == 1 else t.reshape(-1) for t in tensors if has_numbers(t) and t.element_size() > 1]
        samples = [flat[:: flat.numel() // _SAMPLE_NUMEL | 1] for flat in flats]
        if len({sample.device for sample in samples}) > 1:
            samples = [sample.to(samples[0].device) for sample in samples]
        self._numbers = torch.cat(samples) if samples else None

    def differs_from(self, other: "WeightSample") -> bool:
        if self._versions != other._versions:
            return True
        return not (self._numbers is None or other._numbers is None or torch.equal(self._numbers, other._numbers))


def have_weights_changed(earlier: Sequence[WeightSample]) -> bool:
    """All samples are launched before the host waits for the first."""
    now = [WeightSample(sample.params) for sample in earlier]
    return any(map(WeightSample.differs_from, earlier, now))
