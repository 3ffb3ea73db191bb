# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tells which tensors an operation touches, for a class that a tensor is given so that we see its use."""

from typing import Any

from ..common.torch_private import leaves_of

_PROPERTIES_THAT_TOUCH = {"data", "T", "mT", "H", "mH", "real", "imag"}
_METHODS_THAT_DONT = {
    *("__hash__", "__len__", "__set__", "__delete__", "dim", "element_size", "get_device", "numel", "nelement"),
    *("is_complex", "is_contiguous", "is_floating_point", "requires_grad_", "size", "stride"),
    *("register_hook", "register_post_accumulate_grad_hook"),
    *("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"),
}


def name_of_operation(func: Any) -> str | None:
    """Of the function, or of the property that it reads. A property that is written in Python counts as ``data``."""
    name = getattr(func, "__name__", None)
    return getattr(func.__self__, "__name__", "data") if name == "__get__" else name


def operands_touched(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """Those of an operation given to ``__torch_function__`` that it may read or write, or make a way to."""
    name, is_property = name_of_operation(func), getattr(func, "__name__", None) == "__get__"
    touches_own = name in _PROPERTIES_THAT_TOUCH if is_property else name not in _METHODS_THAT_DONT
    others = args if touches_own else args[1:]
    return leaves_of((others, kwargs)) if others or kwargs else []
