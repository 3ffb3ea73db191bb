# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds out whether the script has hooks that run in backward, and so may read or change any weight's ``.grad``.

The fixes take a gradient away as it arrives. While there are such hooks, it stays until DeepSpeed's own bucket would
have left. Hooks on modules, weights and their ``AccumulateGrad`` nodes can be listed. Those on activations can't, but
torch numbers every hook of any kind, so one that was made since forward began shows in that count. Backward also
reaches whatever the model's inputs were computed from, so that is searched for hooks in both ways.

Other code, such as an autograd function, can't be foreseen. It is refused if it asks DeepSpeed for a gradient, or
uses a ``.grad`` that has gone. See Note [Unforeseen reads].
"""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ..common import torch_private
from ..common.engine_log import report
from .gradient_reads import GradientWatch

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
        self.unforeseen = GradientWatch(engine)
        self._engine = engine
        self.own_ids = {  # of DeepSpeed's hooks
            handle.id for name in ("_grad_acc_hooks", "_leaf_module_hooks") for handle in getattr(optimizer, name, ())
        }
        _watches.add(self)
        self._in_the_model = self._model_has_any()
        self._behind_the_inputs = False  # on a leaf of their graph, in this pass
        # Each is the count of hooks at some moment. A search is repeated only if it found some, or there are new ones.
        self._made_before_listing = self._made_before_pass = self._made_before_last_gradient = _hooks_made()
        self._made_before_search: int | None = None
        self._made_in_last_pass = False
        self._in_forward = False  # or between several forwards and their backward
        self._reported = False

    @torch.compiler.disable
    def begin_forward(self) -> None:
        if not torch.is_grad_enabled() or torch_private.in_backward():
            return
        self.unforeseen.clear()
        made = _hooks_made()
        if not self._in_forward:
            self._in_forward, self._made_before_pass, self._behind_the_inputs = True, made, False
        if self._in_the_model or made != self._made_before_listing:
            self._in_the_model, self._made_before_listing = self._model_has_any(), made

    def note_inputs(self, inputs: Collection[torch.Tensor]) -> None:
        """Call after ``begin_forward``, with the inputs that require a gradient."""
        if any(tensor.grad_fn is not None for tensor in inputs):
            self._made_before_pass = self._made_before_last_gradient
        if (made := _hooks_made()) != self._made_before_search:
            self._behind_the_inputs |= _lists_any((), _leaves_behind(inputs), _watches)
            self._made_before_search = None if self._behind_the_inputs else made

    def has_hooks(self) -> bool:
        """Whether this rank has any, or made some in its last backward, as a checkpoint's recomputation may."""
        is_listed = self._in_the_model or self._behind_the_inputs
        return is_listed or self._made_in_last_pass or _hooks_made() > self._made_before_pass

    def begin_backward(self, has_hooks: bool) -> None:
        """``has_hooks`` may be true for another rank's sake."""
        self.may_look = has_hooks

    def gradient_arrived(self) -> bool:
        """Returns whether the gradient must stay where hooks can see it."""
        self._in_forward, self._made_before_last_gradient = False, _hooks_made()
        self._made_in_last_pass = self._made_before_last_gradient > self._made_before_pass
        self.may_look |= self._made_in_last_pass
        if self.may_look and not self._reported:
            self._reported = True
            report(self._engine, "leaves gradients in place as long as stock does, while hooks may look at them")
        return self.may_look

    def check_request(self) -> None:
        """Call where ``safe_get_full_grad`` and its kin reach for a reduced gradient."""
        if torch_private.in_backward() and not (self.may_look or self.has_hooks()):
            raise RuntimeError(
                "The script asks for a weight's gradient, or sets it, in the middle of backward and outside any hook "
                "of this model's, as an autograd function would. ZeRO may be reducing that gradient already. Do it "
                "after backward, or in a hook on one of the model's modules, weights, activations or inputs."
            )

    def _model_has_any(self) -> bool:
        return _lists_any(self._engine.module.modules(), list(self._engine.module.parameters()), [self])


@torch.compiler.disable
def watch_inputs(optimizer: Any, inputs: Any) -> None:
    """Call as the engine's forward begins, once the optimizer's reducer has heard of it."""
    if (reducer := getattr(optimizer, "reducer", None)) is not None and torch.is_grad_enabled():
        tensors = (each for each in torch_private.leaves_of(inputs) if isinstance(each, torch.Tensor))
        if differentiable := [tensor for tensor in tensors if tensor.requires_grad]:
            reducer.hooks.note_inputs(differentiable)


def _lists_any(modules: Iterable[Any], leaves: Collection[torch.Tensor], watches: Iterable[HookWatch]) -> bool:
    """DeepSpeed's own hooks for the engines of ``watches`` don't count."""
    own = set().union(*(watch.own_ids for watch in watches))
    with own_hooks():
        return any(
            table and not own.issuperset(table) for table in torch_private.backward_hook_tables(modules, leaves)
        )


def _leaves_behind(tensors: Collection[torch.Tensor]) -> list[torch.Tensor]:
    """The leaves of the autograd graph that has computed ``tensors``."""
    leaves = [node.variable for node in torch_private.nodes_behind(tensors) if type(node).__name__ == "AccumulateGrad"]
    return leaves + [tensor for tensor in tensors if tensor.is_leaf]


def run_last(handles: Iterable[RemovableHandle]) -> None:
    """Move these hooks behind any that were registered after them."""
    for handle in handles:
        hooks = handle.hooks_dict_ref()
        if hooks is not None and len(hooks) > 1 and handle.id in hooks:
            hooks[handle.id] = hooks.pop(handle.id)  # autograd doesn't see move_to_end()
