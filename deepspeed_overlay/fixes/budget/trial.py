# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds out whether a checkpointed block gives the same results without its recomputation.

Note [Trial]
    Before anything of a block is kept, we watch one forward and its recomputation. The forward must leave the block's
    weights, buffers and counters as they were, or else stock changes them twice, as it does batch statistics. And the
    recomputation must repeat the forward's products and random numbers. A block that fails is always recomputed.

    Where the whole recomputation might be skipped, we also watch it for communication of any kind. That covers what
    checkpointing runs around the block, such as its hooks.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..common import torch_private
from .late_changes import has_numbers
from .products import Fingerprints, Intercepting, fingerprint

_DEEPSPEEDS = ("ds_grads_remaining", "applied_pre_backward_ref_cnt")  # the counters of ZeRO-3's own hooks


def has_only_plain_tensors(block: torch.nn.Module) -> bool:
    """A subclass that wraps other tensors, such as a quantized weight, has no size or values that we could read."""
    tensors = (*block.parameters(), *block.buffers())
    return all(type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ for tensor in tensors)


class Trial:
    """One forward of a block that is being watched, until its recomputation."""

    def __init__(self, block: torch.nn.Module, on_communication: Callable[[], None] | None) -> None:
        """``on_communication`` is given where the recomputation might be skipped. All weights are then gathered."""
        self.has_passed: bool | None = None
        self.forward = Fingerprints()
        self._block, self._on_communication = block, on_communication

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        before = self._state()
        with self.forward.recording(), _watching_the_recomputation(self._on_communication):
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
        block, are_gathered = self._block, self._on_communication is not None
        weights = [param for param in block.parameters() if are_gathered or not hasattr(param, "ds_id")]
        items = (item for part in block.modules() for item in vars(part).items())
        values = [value for name, value in items if name not in _DEEPSPEEDS]
        tensors = [*weights, *block.buffers(), *(value for value in values if type(value) is torch.Tensor)]
        sums = [fingerprint(t).tolist() for t in tensors if has_numbers(t)]
        return [*sums, *(repr(value) for value in values if type(value) in (int, float))]


def _watching_the_recomputation(on_communication: Callable[[], None] | None) -> contextlib.AbstractContextManager[Any]:
    """Checkpointing recomputes inside the hook that gives backward a saved tensor."""
    if on_communication is None:
        return contextlib.nullcontext()
    pack, unpack = torch_private.saving_hooks()

    def is_chosen(func: Any) -> bool:
        if "c10d" in func.namespace:
            on_communication()
        return False

    def watched_unpack(packed: Any) -> Any:
        collectives = torch_private.count_collectives()
        with Intercepting(is_chosen, lambda _, kernel: kernel()):
            tensor = unpack(packed)
        if torch_private.count_collectives() != collectives:
            on_communication()
        return tensor

    return torch.autograd.graph.saved_tensors_hooks(functools.wraps(pack)(lambda x: pack(x)), watched_unpack)
