# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds out whether the script has hooks that run in backward, and so may read or change any weight's ``.grad``.

The fixes take a gradient away as it arrives. While there are such hooks, it stays until DeepSpeed's own bucket would
have left. Hooks on modules, weights and their ``AccumulateGrad`` nodes can be listed. Those on activations can't, but
torch numbers every hook of any kind, so one that was made since forward began shows in that count.

An autograd function can't be foreseen in either way, and so is refused if it asks DeepSpeed for a gradient.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ..common import torch_private
from ..common.engine_log import report

_discounted = 0
_watches: "weakref.WeakSet[HookWatch]" = weakref.WeakSet()


def discount_hooks(count: int) -> None:
    """That many hooks are being made, and not by the script."""
    global _discounted
    _discounted += count


def _hooks_made() -> int:
    return RemovableHandle.next_id - _discounted


@contextlib.contextmanager
def own_hooks() -> Iterator[None]:
    """The hooks that are made inside this context are not the script's."""
    before = _hooks_made()
    try:
        yield
    finally:
        discount_hooks(_hooks_made() - before)


class HookWatch:
    """What this rank knows of the script's backward hooks. While they ``may_look``, gradients stay in ``.grad``."""

    def __init__(self, engine: Any, optimizer: Any) -> None:
        self.may_look = False
        self._engine = engine
        self._own = {
            handle.id for name in ("_grad_acc_hooks", "_leaf_module_hooks") for handle in getattr(optimizer, name, ())
        }
        self._listed = self._lists_any()
        self._made_before_listing = self._made_before_pass = _hooks_made()
        self._made_in_last_pass = False
        self._in_forward = False  # or between several forwards and their backward
        self._reported = False
        _watches.add(self)

    @torch.compiler.disable
    def begin_forward(self) -> None:
        if not torch.is_grad_enabled() or torch_private.in_backward():
            return
        made = _hooks_made()
        if not self._in_forward:
            self._in_forward, self._made_before_pass = True, made
        if self._listed or made != self._made_before_listing:
            self._listed, self._made_before_listing = self._lists_any(), made

    def has_hooks(self) -> bool:
        """Whether this rank has any, or made some in its last backward, as a checkpoint's recomputation may."""
        return self._listed or self._made_in_last_pass or self._made_in_this_pass()

    def begin_backward(self, has_hooks: bool) -> None:
        """``has_hooks`` may be true for another rank's sake."""
        self.may_look = has_hooks

    def gradient_arrived(self) -> bool:
        """Returns whether the gradient must stay where hooks can see it."""
        self._in_forward = False
        self._made_in_last_pass = self._made_in_this_pass()
        self.may_look |= self._made_in_last_pass
        if self.may_look and not self._reported:
            self._reported = True
            report(self._engine, "leaves gradients in place as long as stock does, while hooks may look at them")
        return self.may_look

    def _made_in_this_pass(self) -> bool:
        """DeepSpeed's profiler hooks the forward of every module, on rank 0 alone."""
        if _hooks_made() <= self._made_before_pass:
            return False
        return not getattr(getattr(self._engine, "flops_profiler", None), "started", False)

    def _lists_any(self) -> bool:
        with own_hooks():
            tables = torch_private.backward_hook_tables(self._engine.module)
            return any(table and not self._own.issuperset(table) for table in tables)


def check_gradient_request() -> None:
    """Call where ``safe_get_full_grad`` and its kin reach for a reduced gradient."""
    if torch_private.in_backward() and _watches and not any(each.may_look or each.has_hooks() for each in _watches):
        raise RuntimeError(
            "The script asks for a weight's gradient, or sets it, in the middle of backward and outside any hook, as "
            "an autograd function would. ZeRO may be reducing that gradient already. Do it after backward, or in a "
            "hook on a module, a weight or an activation."
        )


def run_last(handles: Iterable[RemovableHandle]) -> None:
    """Move these hooks behind any that were registered after them."""
    for handle in handles:
        hooks = handle.hooks_dict_ref()
        if hooks is not None and len(hooks) > 1 and handle.id in hooks:
            hooks[handle.id] = hooks.pop(handle.id)  # autograd doesn't see move_to_end()
