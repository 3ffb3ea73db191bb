# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets a long tail of ZeRO-2 reductions run under the next forward, without raising the peak.

A forward begins with little memory in use, and ends near the peak. So the tail may be as large as the activations
that are yet to come. Before each block the host waits for the reductions whose memory no longer fits in that room.
The blocks have hooks only while the engine's forward runs with a tail, so a copy of the model never gets one.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch

from ..common import torch_private
from ..common.hook_watch import discount_hooks
from .buffer_ring import BufferRing
from .headroom import allocated_bytes


class Tail(Protocol):
    def allowance(self) -> int:
        """The bytes that the backward now ending may leave in flight."""


class FixedTail(NamedTuple):
    nbytes: int

    def allowance(self) -> int:
        return self.nbytes


class TailWatch:
    def __init__(self, engine: Any, ring: BufferRing, stock_bytes: int) -> None:
        """As many bytes as stock's buckets take may stay in flight with no room, but none at the peak."""
        self._ring = ring
        self._floor = stock_bytes
        stacks = sorted(_stacks(engine.module), key=lambda stack: sum(p.numel() for p in stack.parameters()))
        self._blocks = [block for stack in stacks for block in stack.children()]
        self._handles: list[Any] = []
        self._saw_forward = False
        self._forward_peak = self._allocated = self._growth = 0
        if self._blocks and not any(isinstance(block, torch.jit.ScriptModule) for block in self._blocks):
            engine.register_forward_pre_hook(self._begin_forward)
            engine.register_forward_hook(self._end_forward, always_call=True)

    def allowance(self) -> int:
        watched, self._saw_forward = self._saw_forward, False
        # Compiled code ignores hooks that come and go, or is compiled again for each.
        return self._ring.budget if watched and not torch_private.compiler_in_use() else self._floor

    def _begin_forward(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._ring.held_bytes:
            self._allocated, self._growth = allocated_bytes()[0], 0
            self._handles += [
                block.register_forward_pre_hook(functools.partial(self._before_block, block is self._blocks[-1]))
                for block in self._blocks
            ]
            discount_hooks(len(self._blocks))

    def _before_block(self, is_last: bool, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if is_last:  # a head may follow it
            self._ring.limit_loans(0)
        elif self._ring.held_bytes > self._floor:
            allocated = allocated_bytes()[0]
            self._allocated, self._growth = allocated, max(self._growth, allocated - self._allocated)
            self._ring.limit_loans(max(self._floor, self._forward_peak - allocated - self._growth))

    def _end_forward(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._handles:
            self._ring.limit_loans(0)  # the last block may not have run
        while self._handles:
            self._handles.pop().remove()
        self._saw_forward = True
        if torch.is_grad_enabled():
            self._forward_peak = allocated_bytes()[0]


def _stacks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The outermost lists of blocks."""
    if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
        yield module
    else:
        for child in module.children():
            yield from _stacks(child)
