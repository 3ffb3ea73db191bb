# SPDX-License-Identifier: Apache-2.0
"""Catches a read of a ZeRO-3 weight that we have released, and that stock would still have gathered.

A released weight is an empty tensor, which many operations accept. So until its next use such a weight is given a
class that sees every operation. Other released weights stay plain: on stock they are empty too.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .weight_states import is_gathered, is_scheduled

_PROPERTIES_THAT_READ = {"data", "T", "mT", "H", "mH", "real", "imag"}
_METHODS_THAT_DONT = {
    *("__format__", "__hash__", "__len__", "__repr__", "data_ptr", "dim", "element_size", "get_device", "numel"),
    *("is_complex", "is_contiguous", "is_floating_point", "nelement", "requires_grad_", "size", "stride"),
    *("register_hook", "register_post_accumulate_grad_hook", "untyped_storage"),
    *("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"),
}


class _Released(torch.nn.Parameter):
    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _reads(func, args):
            leaves: list[Any] = tree_leaves((args, kwargs))
            for param in leaves:
                if type(param) is _Released:
                    _make_plain(param)
                    if not is_gathered(param) and (on_read := vars(param)["ds_on_read"]()) is not None:
                        on_read(param)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class EarlyReads:
    def __init__(self, on_read: Callable[[Any], None]) -> None:
        """``on_read`` is a method. It gets the weight before the operation does, and may gather it."""
        self._on_read = weakref.WeakMethod(on_read)  # a weight doesn't keep its engine
        self._watched: dict[int, Any] = {}

    def watch(self, param: Any) -> None:
        if type(param) is torch.nn.Parameter:  # a subclass has behaviour of its own to lose
            self._watched[id(param)] = param
            vars(param)["ds_on_read"] = self._on_read
            param.__class__ = _Released

    def unwatch(self, param: Any) -> None:
        if self._watched.pop(id(param), None) is not None:
            _make_plain(param)

    def clear(self) -> None:
        while self._watched:
            _make_plain(self._watched.popitem()[1])


def needs_no_gather(parameters: "OrderedDict[str, Any]", name: str) -> bool:
    """DeepSpeed gathers a released weight that is looked up in forward, which hangs if only one rank does that."""
    if torch.compiler.is_compiling():
        return False
    param = OrderedDict.__getitem__(parameters, name)
    return type(param) is _Released or (is_scheduled(param) and is_gathered(param))


def _make_plain(param: Any) -> None:
    param.__class__ = torch.nn.Parameter


def _reads(func: Any, args: Any) -> bool:
    name = getattr(func, "__name__", None)
    if name == "__get__":
        return getattr(func.__self__, "__name__", None) in _PROPERTIES_THAT_READ
    if name in ("view_as", "expand_as") and args[0] is args[-1]:  # the way to a weight's node in the graph
        return False
    return name not in ("__set__", "__delete__") and name not in _METHODS_THAT_DONT
