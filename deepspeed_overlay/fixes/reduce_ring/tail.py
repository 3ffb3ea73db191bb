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
from ..common.memory import allocated_bytes
from .in_flight import InFlight


class Tail(Protocol):
    """A policy for how many reductions may still be in flight when a backward ends."""

    def carry_over(self) -> None:
        """Waits for what the backward now ending may not leave in flight."""


class WholeTail(NamedTuple):
    """For a budget that the user has set."""

    in_flight: InFlight

    def carry_over(self) -> None:
        self.in_flight.carry_over(self.in_flight.budget)


class TailWatch:
    """The default policy, which watches the next forward's memory and waits before it nears the peak."""

    def __init__(self, engine: Any, in_flight: InFlight, stock_bytes: int) -> None:
        """As many bytes as stock's buckets take may stay in flight with no room, but none at the peak."""
        self._in_flight = in_flight
        self._floor = stock_bytes
        stacks = sorted(_stacks(engine.module), key=lambda stack: sum(p.numel() for p in stack.parameters()))
        self._blocks = [block for stack in stacks for block in stack.children()]
        self._handles: list[Any] = []
        self._saw_forward = False
        self._forward_peak = self._allocated = self._growth = 0
        if self._blocks and not any(isinstance(block, torch.jit.ScriptModule) for block in self._blocks):
            engine.register_forward_pre_hook(self._begin_forward)
            engine.register_forward_hook(self._end_forward, always_call=True)

    def carry_over(self) -> None:
        watched, self._saw_forward = self._saw_forward, False
        # Compiled code ignores hooks that come and go, or is compiled again for each.
        is_long = watched and not torch_private.compiler_in_use()
        self._in_flight.carry_over(self._in_flight.budget if is_long else min(self._floor, self._in_flight.budget))

    def _begin_forward(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._in_flight.held_bytes:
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
            self._in_flight.limit(0)
        elif self._in_flight.held_bytes > self._floor:
            allocated = allocated_bytes()[0]
            self._allocated, self._growth = allocated, max(self._growth, allocated - self._allocated)
            self._in_flight.limit(max(self._floor, self._forward_peak - allocated - self._growth))

    def _end_forward(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._handles:
            self._in_flight.limit(0)  # the last block may not have run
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
