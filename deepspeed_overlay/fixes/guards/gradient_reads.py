# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Notices a script that uses a weight's ``.grad`` in the middle of backward, from code that we couldn't foresee.

Note [Unforeseen reads]
    Gradients stay in ``.grad`` for the hooks that ``backward_hooks`` finds. Other code can run in backward too: an
    autograd function, a hook on a tensor that has nothing to do with the model, or a hook that a recomputation makes
    when some gradients have gone already. It would find None where stock has a gradient, and scripts skip such a
    weight without a word. So from the moment that its gradient is sent until DeepSpeed's epilogue, a weight has a
    class that raises then.
"""

import weakref
from typing import Any

import torch
from deepspeed.utils import z3_leaf_parameter

from ..common import torch_private
from .subclasses import Watched, add_mixin, remove_mixin

_watches: "weakref.WeakSet[GradientWatch]" = weakref.WeakSet()  # a weight doesn't refer to its engine


class _HasSentItsGradient(Watched):
    """A weight whose gradient has been sent in this backward."""

    @property
    def grad(self) -> Any:
        return _after_reporting(self).__get__(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        _after_reporting(self).__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        _after_reporting(self).__delete__(self)

    _grad = grad  # torch has both names


def _after_reporting(param: Any) -> Any:
    """Reports a use of the weight's gradient. Returns the descriptor with which its own class serves that use."""
    if torch_private.in_backward() and not (_is_deepspeeds_hook_for(param) or _is_bookkeeping()):
        for watch in _watches:
            watch.note_use(param)
    return param.own_class.grad


def _is_deepspeeds_hook_for(param: Any) -> bool:
    """Whether autograd is in the node at which DeepSpeed takes this weight's gradient, as it may do more than once."""
    return getattr(torch_private.running_node(), "variable", None) is param


def _is_bookkeeping() -> bool:
    """``Module.to`` visits every gradient, also in a recomputed forward, and so does the compiler for its inputs."""
    return torch.is_grad_enabled() or torch_private.is_inside_the_compiler()


class GradientWatch:
    """The weights of one model whose gradients this backward has sent, maybe sooner than stock would."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._watched: dict[int, Any] = {}  # by id
        self._has_seen_a_use = False
        for earlier in _watches:  # a backward of an earlier engine for this model may have raised
            earlier.clear()
        _watches.add(self)

    def watch(self, param: Any) -> None:
        """Call once its gradient has been sent, unless that had stayed for hooks."""
        if not z3_leaf_parameter(param):  # DeepSpeed looks at those gradients in a module's hook and in its epilogue
            self._watched[id(param)] = param
            add_mixin(param, _HasSentItsGradient)

    def stop_watching(self, param: Any) -> None:
        if self._watched.pop(id(param), None) is not None:
            remove_mixin(param, _HasSentItsGradient)

    def clear(self) -> bool:
        """Call as backward ends, and before a forward, since a backward may have raised.

        Returns whether the script has used a gradient that was still there, because only a copy of it was sent.
        """
        for param in list(self._watched.values()):
            self.stop_watching(param)
        has_seen_a_use, self._has_seen_a_use = self._has_seen_a_use, False
        return has_seen_a_use

    def note_use(self, param: Any) -> None:
        if id(param) not in self._watched:
            return
        self._has_seen_a_use = True
        if param.own_class.grad.__get__(param) is None:
            name = self._engine.param_names.get(param, "a weight")
            raise RuntimeError(
                f"The script uses the .grad of {name} in the middle of backward, and ZeRO has "
                "already taken that gradient to reduce it. ZeRO leaves gradients in place if the model has a backward "
                "hook, so call `register_hook(lambda _: None)` on any one of its trainable weights before training."
            )
