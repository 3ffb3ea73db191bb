# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tells of the calls of some modules, by hooks that do nothing in a copy of the model."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ..common.torch_private import in_backward

_watches: weakref.WeakValueDictionary[int, "CallWatch"] = weakref.WeakValueDictionary()
_new_number = itertools.count().__next__


class CallWatch:
    """The forward pre-hooks on some modules. They go before any others, and come off when this object goes."""

    def __init__(self, modules: Sequence[torch.nn.Module], on_call: Callable[[Any, Any, Any], None]) -> None:
        """``on_call`` gets the module and its arguments of both kinds, except in a recomputation."""
        self.modules, self.on_call = modules, on_call
        _watches[number := _new_number()] = self
        hook = functools.partial(_before_call, number)
        handles = [module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True) for module in modules]
        weakref.finalize(self, _remove, handles).atexit = False


@torch.compiler.disable
def _before_call(number: int, module: Any, args: Any, kwargs: Any = None) -> None:
    """torch leaves out ``kwargs`` if the hook has been removed during this very call."""
    if (watch := _watches.get(number)) is not None and module in watch.modules and not in_backward():
        watch.on_call(module, args, kwargs)


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
