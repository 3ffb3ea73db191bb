# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds out whether a checkpointed block gives the same results without its recomputation.

Note [Trial]
    Before anything of a block is kept, we watch one forward and its recomputation. The forward must leave the block's
    weights, buffers and counters as they were, or else stock changes them twice, as it does batch statistics. And the
    recomputation must repeat the forward's products and random numbers. A block that fails is always recomputed.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .products import Fingerprints, fingerprint

_DEEPSPEEDS = ("ds_grads_remaining", "applied_pre_backward_ref_cnt")  # the counters of ZeRO-3's own hooks


class Trial:
    """One forward of a block that is being watched, until its recomputation."""

    def __init__(self, block: torch.nn.Module, sees_sharded_weights: bool) -> None:
        """ZeRO-3's weights may be read only where the block's call has gathered all of them."""
        self.has_passed: bool | None = None
        self.forward = Fingerprints()
        self._block, self._sees_sharded_weights = block, sees_sharded_weights

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        before = self._state()
        with self.forward.recording():
            yield
        if self._state() != before:
            self.has_passed = False

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        recomputation = Fingerprints()
        try:
            with recomputation.recording():
                yield
        finally:  # checkpointing ends a recomputation by raising
            self.has_passed = self.has_passed is None and self.forward.begins_with(recomputation)

    def _state(self) -> list[Any]:
        block = self._block
        weights = [p for p in block.parameters() if self._sees_sharded_weights or not hasattr(p, "ds_id")]
        tensors = [tensor for tensor in (*weights, *block.buffers()) if tensor.layout is torch.strided]
        attributes = (item for part in block.modules() for item in vars(part).items())
        numbers = [value for name, value in attributes if type(value) in (int, float) and name not in _DEEPSPEEDS]
        return [*(fingerprint(tensor).tolist() for tensor in tensors), *map(repr, numbers)]
