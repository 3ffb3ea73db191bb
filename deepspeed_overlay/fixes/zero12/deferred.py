# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets the last reductions of a ZeRO-2 backward run under the next forward, without raising the peak.

Note [Deferred reductions]
    Between the micro-batches of a ZeRO-2 step, nothing reads the accumulated gradients. So a backward need not wait
    for its last reductions. Wherever a reader could see a gradient, backward does end by waiting for them.

    A forward begins with little memory in use, and ends near the peak. So the buckets in flight may be as large as the
    activations that are yet to come. Before each block of the model, the host waits for the reductions whose memory no
    longer fits in that room.
"""

import functools
from typing import Any

import torch

from ..common import torch_private
from ..common.blocks import blocks_of
from ..common.memory import Headroom, allocated_bytes
from ..guards.backward_hooks import discount_hooks
from .reduce_budget import ReduceBudget


class DeferredReductions:
    """The policy for the reductions that are still in flight when a backward ends.

    Under a budget that the user has set, all of them may stay in flight. Under an automatic one the next forward is
    watched. Its blocks have hooks only while it runs beside reductions, so a copy of the model never gets such a hook.
    """

    def __init__(self, engine: Any, budget: ReduceBudget) -> None:
        self._budget = budget
        self._queue = budget.queue
        self._always_allowed = budget.nbytes if budget.stock_bytes is None else budget.stock_bytes
        self._blocks = blocks_of(engine.module)
        self._handles: list[Any] = []
        self._saw_forward = False
        self._forward_peak = 0
        self._headroom = Headroom()
        can_be_hooked = self._blocks and not any(isinstance(block, torch.jit.ScriptModule) for block in self._blocks)
        if can_be_hooked and budget.stock_bytes is not None:
            engine.register_forward_pre_hook(self._begin_forward)
            engine.register_forward_hook(self._end_forward, always_call=True)

    def end_backward(self) -> None:
        """Waits for the reductions that may not run under the next forward."""
        saw_forward, self._saw_forward = self._saw_forward, False
        # Compiled code ignores hooks that come and go, or is compiled again for each.
        can_watch = saw_forward and not torch_private.compiler_in_use()
        self._budget.end_backward(self._budget.nbytes if can_watch else min(self._always_allowed, self._budget.nbytes))

    def _begin_forward(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._queue.nbytes:
            self._headroom = Headroom()
            self._headroom.measure()
            self._handles += [
                block.register_forward_pre_hook(functools.partial(self._before_block, block is self._blocks[-1]))
                for block in self._blocks
            ]
            discount_hooks(len(self._blocks))

    def _before_block(self, is_last: bool, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if is_last:  # the head and the loss follow it, and they set the peak
            self._queue.trim(0)
        elif self._queue.nbytes > self._always_allowed:
            self._queue.trim(max(self._always_allowed, self._headroom.measure(under=self._forward_peak)))

    def _end_forward(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._handles:
            self._queue.trim(0)  # the last block may not have run
        while self._handles:
            self._handles.pop().remove()
        self._saw_forward = True
        if torch.is_grad_enabled():
            self._forward_peak = allocated_bytes()[0]
