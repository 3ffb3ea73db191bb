# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Catches or explains a read of a released ZeRO-3 weight.

A released weight is an empty tensor, which many operations accept. Where stock would still have it gathered, it is
given a class that sees every operation. Otherwise it can't refuse to be read, since libraries initialize, cast and
list weights in that state. Then all that is left to go by is the text of torch's error.
"""

import re
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from ..common import torch_private
from ..common.operations import PassingClass, make_plain, operands_touched
from .saved_views import hooks_of, is_scheduled
from .weight_states import is_gathered

_LISTINGS = {"__format__", "__repr__", "data_ptr", "untyped_storage"}  # which libraries make of released weights too


class _Released(PassingClass):
    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for param in () if _only_lists(func, args) else operands_touched(func, args, kwargs):
            if type(param) is _Released:
                make_plain(param)
                if not is_gathered(param) and (on_read := vars(param)["ds_on_read"]()) is not None:
                    on_read(param)
        with torch_private.without_subclasses():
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
            make_plain(param)

    def clear(self) -> None:
        while self._watched:
            make_plain(self._watched.popitem()[1])


def needs_no_gather(parameters: "OrderedDict[str, Any]", name: str) -> bool:
    """DeepSpeed gathers a released weight that is looked up in forward, which hangs if only one rank does that."""
    if torch.compiler.is_compiling():
        return False
    param = OrderedDict.__getitem__(parameters, name)
    if type(param) is _Released or (getattr(param, "ds_active_sub_modules", None) and is_gathered(param)):
        return True
    hooks = hooks_of(param) if getattr(parameters, "_in_forward", False) else None
    return (hooks is not None and hooks.lend_if_needed(param)) or (is_scheduled(param) and is_gathered(param))


def _only_lists(func: Any, args: Any) -> bool:
    name = getattr(func, "__name__", None)
    finds_its_node = name in ("view_as", "expand_as") and args[0] is args[-1]
    return finds_its_node or name in _LISTINGS


_EMPTY_OPERAND = re.compile(
    r"(vec|tensor [ab]|size) \(0\)|(shape|src|tensor) \[0\]|size 0\b|\b\d+x0\b"
    r"|must be (2-D|a matrix|a 3D tensor)|at least three dimensions"
    r"|tensor of dimension 1\b|number of dimensions \(1\)|in range of \[-1, 0\]"
)
_ADVICE = (
    "\nIs one of these tensors a weight? ZeRO-3 releases a weight outside its own module's forward, and it is then "
    "empty. Read it inside `with deepspeed.zero.GatheredParameters(weight):`. To train it from another module's "
    "forward, call `deepspeed.zero.register_external_parameter(that_module, weight)` first."
)


def explain(error: BaseException | None) -> None:
    match error:
        case RuntimeError(args=[str(text)]) | IndexError(args=[str(text)]):
            if _ADVICE not in text and _EMPTY_OPERAND.search(text):
                error.args = (text + _ADVICE,)
