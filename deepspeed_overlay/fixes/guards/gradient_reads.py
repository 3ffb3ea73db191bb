# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Notices a script that uses a weight's ``.grad`` in the middle of backward, from code that we couldn't foresee.

Note [Unforeseen reads]
    Gradients stay in ``.grad`` for the hooks that ``backward_hooks`` finds. Other code can run in backward too: an
    autograd function, a hook on a tensor that has nothing to do with the model, or a hook that a recomputation makes
    when some gradients have gone already. It would find None where stock has a gradient, and scripts skip such a
    weight without a word. So once its gradient is sent, a weight has a class that raises then, until backward ends.

    DeepSpeed looks at gradients too. It does so in the ``AccumulateGrad`` nodes of the model's weights, where a hook
    of the script's would have been found, and once the last node has run.
"""

import weakref
from typing import Any

import torch

from ..common import torch_private
from .subclasses import Watched, add_mixin, remove_mixin

_GRAD: Any = torch.Tensor.grad

_watches: "weakref.WeakSet[GradientWatch]" = weakref.WeakSet()


class _HasSentItsGradient(Watched):
    """A weight whose gradient has been sent in this backward."""

    @property
    def grad(self) -> Any:
        _report_use(self)
        return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        _report_use(self)
        _GRAD.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        _report_use(self)
        _GRAD.__delete__(self)


def _report_use(param: Any) -> None:
    if (node := torch_private.running_node()) is not None and not torch_private.is_inside_the_compiler():
        for watch in _watches:
            watch.note_use(param, node)


class GradientWatch:
    """The weights of one model whose gradients this backward may have taken sooner than stock would."""

    def __init__(self, model: Any) -> None:
        self.has_seen_a_use = False  # in this backward, of a gradient that was still there
        self._model = model
        self._weight_ids = set(map(id, model.parameters()))
        self._watched: dict[int, torch.Tensor] = {}  # by id
        _watches.add(self)

    def watch(self, param: Any) -> None:
        """Call once its gradient has been sent, unless that had stayed for hooks."""
        self._watched[id(param)] = param
        add_mixin(param, _HasSentItsGradient)

    def stop_watching(self, param: Any) -> None:
        if self._watched.pop(id(param), None) is not None:
            remove_mixin(param, _HasSentItsGradient)

    def clear(self) -> None:
        """Call as backward ends, and before a forward, since a backward may have raised."""
        self.has_seen_a_use = False
        for param in list(self._watched.values()):
            self.stop_watching(param)

    def note_use(self, param: torch.Tensor, node: Any) -> None:
        if id(param) not in self._watched or id(getattr(node, "variable", None)) in self._weight_ids:
            return
        self.has_seen_a_use = True
        if _GRAD.__get__(param) is None:
            names = (name for name, other in self._model.named_parameters() if other is param)
            raise RuntimeError(
                f"The script uses the .grad of {next(names, 'a weight')} in the middle of backward, and ZeRO has "
                "already taken that gradient to reduce it. ZeRO leaves gradients in place if the model has a backward "
                "hook, so call `register_hook(lambda _: None)` on any one of its trainable weights before training."
            )
