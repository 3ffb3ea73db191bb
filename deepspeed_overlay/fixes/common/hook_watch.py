# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds out whether the script has hooks that run in backward, and so may read or change any weight's ``.grad``.

The fixes take a gradient away as it arrives. While there are such hooks, it stays until DeepSpeed's own bucket would
have left. Hooks on modules and weights can be listed. Those on activations can't, but torch numbers every hook of any
kind, so one that was made since forward began shows in that count.
"""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from deepspeed.utils import logger
from torch.utils.hooks import RemovableHandle

from . import torch_private
from .consensus import Consensus
from .engine_log import report

_POLLS_TO_REMEMBER = 1000

_discounted = 0


def discount_hooks(count: int) -> None:
    """That many hooks are being made, and not by the script."""
    global _discounted
    _discounted += count


def _hooks_made() -> int:
    return RemovableHandle.next_id - _discounted


class HookWatch:
    """``on`` is the same on every rank. See Note [Poll or muster]."""

    def __init__(self, engine: Any, optimizer: Any, consensus: Consensus) -> None:
        self.on = False
        self._engine = engine
        self._consensus = consensus
        self._own = {
            handle.id for name in ("_grad_acc_hooks", "_leaf_module_hooks") for handle in getattr(optimizer, name, ())
        }
        self._listed = self._lists_any()
        self._made_before_listing = self._made_before_pass = _hooks_made()
        self._made_in_last_pass = False
        self._in_forward = False  # or between several forwards and their backward
        self._alone = 0  # polls for which to go on reporting hooks that the others lacked, as they may come again
        self._gradients = 0  # since the last poll
        self._has_polled = False
        self._reported = False

    @torch.compiler.disable
    def begin_forward(self) -> None:
        if not torch.is_grad_enabled() or torch_private.in_backward():
            return
        made = _hooks_made()
        if not self._in_forward:
            self._in_forward, self._made_before_pass = True, made
        if self._listed or made != self._made_before_listing:
            self._listed, self._made_before_listing = self._lists_any(), made

    def gradient_arrived(self, position: object = "") -> bool:
        """Whether it must stay where hooks can see it. Ranks can find hooks together only at the same ``position``."""
        self._gradients += 1
        self._in_forward = False
        self._made_in_last_pass = _hooks_made() > self._made_before_pass and self._made_in_this_pass()
        if not self._has_polled:
            self.poll()
        elif (self._listed or self._made_in_last_pass) and not self.on and not self._alone:
            self._muster(position)
        return self.on

    def poll(self) -> None:
        self.learn(*self._consensus.poll(self.news()))

    def news(self) -> list[int]:
        """This rank's part in a poll."""
        return [0] if self._listed or self._made_in_last_pass or self._made_in_this_pass() or self._alone else []

    def learn(self, news: Collection[int]) -> None:
        self.on, self._gradients, self._has_polled = bool(news), 0, True
        self._alone = max(0, self._alone - 1)
        if self.on and not self._reported:
            self._reported = True
            report(self._engine, "leaves gradients in place as long as stock does, while hooks may look at them")

    def _made_in_this_pass(self) -> bool:
        """DeepSpeed's profiler hooks the forward of every module, on rank 0 alone."""
        if _hooks_made() <= self._made_before_pass:
            return False
        return not getattr(getattr(self._engine, "flops_profiler", None), "started", False)

    def _muster(self, position: object) -> None:
        if self._consensus.muster(f"hooks/{self._gradients}/{position}"):
            self.learn(self.news())
        else:
            self._alone = _POLLS_TO_REMEMBER
            logger.warning(
                "This rank has registered a hook that the others lack. Until the next step, a weight's .grad may be "
                "None by the time that the hook runs. If the hook uses .grad, register it on every rank, or before "
                "the first step."
            )

    def _lists_any(self) -> bool:
        tables = torch_private.backward_hook_tables(self._engine.module)
        return any(table and not self._own.issuperset(table) for table in tables)


def run_last(handles: Iterable[RemovableHandle]) -> None:
    """Move these hooks behind any that were registered after them."""
    for handle in handles:
        hooks = handle.hooks_dict_ref()
        if hooks is not None and len(hooks) > 1 and handle.id in hooks:
            hooks[handle.id] = hooks.pop(handle.id)  # autograd doesn't see move_to_end()
