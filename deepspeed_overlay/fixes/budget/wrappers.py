# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Puts a context around the part of a block that checkpointing runs twice.

Most models checkpoint a call of the block, so the context goes around its ``forward``. Recent releases of transformers
checkpoint inside ``forward``, through a function that the block holds. There it goes around what that function is
given.

A wrapper finds its owner by the block. So in a copy of the block, or once its owner is gone, it only passes calls on.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ..common import torch_private

_CHECKPOINT = "_gradient_checkpointing_func"  # transformers' name for it


class Owner(Protocol):
    """Whoever has wrapped a block."""

    def around(self, block: Any, inputs: list[torch.Tensor]) -> contextlib.AbstractContextManager[Any]: ...


_owners: weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Owner]] = weakref.WeakKeyDictionary()


def wrap(block: Any, owner: Owner) -> None:
    """A block whose ``forward`` somebody else has replaced is left alone."""
    if isinstance(block, torch.jit.ScriptModule):
        return
    own, forward = vars(block), type(block).forward
    _owners[block] = weakref.ref(owner)
    if _CHECKPOINT in own and _CHECKPOINT in getattr(getattr(forward, "__code__", None), "co_names", ()):
        if not _is_wrapper(own[_CHECKPOINT]):
            own[_CHECKPOINT] = functools.partial(_checkpoint, block, own[_CHECKPOINT])
    elif "forward" not in own or getattr(own["forward"], "__func__", None) is forward:
        own["forward"] = functools.partial(_forward, block)


def unwrap(block: Any) -> None:
    own = vars(block)
    if _is_wrapper(own.get("forward")):
        del own["forward"]
    if _is_wrapper(own.get(_CHECKPOINT)):
        own[_CHECKPOINT] = own[_CHECKPOINT].args[1]
    _owners.pop(block, None)


def _is_wrapper(function: object) -> bool:
    return isinstance(function, functools.partial) and function.func in (_forward, _checkpoint)


def _forward(block: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _run(block, functools.partial(type(block).forward, block), *args, **kwargs)


def _checkpoint(block: Any, checkpoint: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(functools.partial(_run, block, function), *args, **kwargs)


def _run(block: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    owner = None if torch.compiler.is_compiling() or block not in _owners else _owners[block]()
    inputs = [leaf for leaf in torch_private.leaves_of((args, kwargs)) if _is_plain_tensor(leaf)] if owner else []
    with owner.around(block, inputs) if owner and inputs else contextlib.nullcontext():
        return function(*args, **kwargs)


def _is_plain_tensor(value: object) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
    return is_dense and not torch_private.functorch_is_active()
