# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps the views that autograd saves, as in ``x @ w.t()``, from holding a released weight in memory.

Each such view is swapped for its shape and offset, and is made again from the weight that backward gathers. No storage
is ever freed under a tensor, so a view that the user holds stays valid.

Before 2.10, torch shows a saved tensor only to a hook, which then stays. There the other tensors of those nodes
get a hook too, which keeps them as they are.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from deepspeed.runtime.zero import partition_parameters  # may be half imported: it needs linear, which needs this

from ..common import torch_private
from ..common.upstream_types import Zero3Param


class _View(NamedTuple):
    """Where a saved view lies in its weight, which is enough to make the view again in backward."""

    param: Zero3Param
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Whole(NamedTuple):
    """A saved tensor that is no view of a weight, and so is kept as it is."""

    tensor: torch.Tensor
    version: int  # torch doesn't check that of a tensor with hooks


def unpin_saved_views(params: Sequence[Zero3Param], outputs: Sequence[torch.Tensor], first_node: int) -> None:
    """``params`` are gathered. Covers the nodes that lead to ``outputs``, from the sequence number ``first_node``."""
    by_address = {param.untyped_storage().data_ptr(): param for param in params}
    pack = functools.partial(_pack, by_address)
    for node, saved in _saved_tensors(outputs, first_node):
        # Other hooks, such as checkpointing's, may hold it.
        if torch_private.SHOWS_SAVED_TENSORS:
            if saved.unpack_hook is None and _viewed(by_address, saved.data) is not None:
                saved.register_hooks(pack, _unpack)
        elif not isinstance(node, torch.autograd.function.FunctionCtx):  # which may need the very object that it saved
            with contextlib.suppress(RuntimeError):  # it has hooks, or is None
                saved.register_hooks(pack, _unpack)


def view_finder(params: Sequence[Zero3Param]) -> Callable[[torch.Tensor], Callable[[], torch.Tensor] | None]:
    """``params`` are gathered. For a view of one of them, the result gives a function that makes that view again."""
    by_address = {param.untyped_storage().data_ptr(): param for param in params}

    def find_view(tensor: torch.Tensor) -> Callable[[], torch.Tensor] | None:
        return (
            functools.partial(_unpack, _pack(by_address, tensor)) if _viewed(by_address, tensor) is not None else None
        )

    return find_view


def hooks_of(weight: Any) -> Any:
    """The ``ModuleHooks`` that gather it, if there are any. They agree on each gather with the other ranks."""
    return weight.ds_module_hooks() if hasattr(weight, "ds_module_hooks") else None


def is_released(weight: torch.Tensor) -> bool:
    status = getattr(weight, "ds_status", None)  # checkpointing gives a plain tensor
    return status is partition_parameters.ZeroParamStatus.NOT_AVAILABLE


@contextlib.contextmanager
def gathered_for_one_node(weight: Any) -> Iterator[None]:
    """A node that runs outside its module's backward finds ``weight`` released, and leaves it so."""
    if not is_released(weight):
        yield
    elif (hooks := hooks_of(weight)) is not None:
        with hooks.gathered(weight):
            yield
    else:
        weight.all_gather()
        try:
            yield
        finally:
            with torch.no_grad():
                weight.partition()


def _saved_tensors(outputs: Sequence[torch.Tensor], first_node: int) -> Iterator[tuple[Any, Any]]:
    for node in torch_private.nodes_behind(outputs, first_node):
        for name in torch_private.saved_tensor_names(node.__class__):
            try:
                saved = getattr(node, name)
            except RuntimeError:
                continue  # a backward inside the module has freed it
            yield from ((node, each) for each in (saved if isinstance(saved, tuple) else [saved]))


def _viewed(by_address: dict[int, Zero3Param], tensor: Any) -> Zero3Param | None:
    """A parameter saved as itself follows its gathers, and has another type."""
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_complex():
        return None
    param = by_address.get(tensor.untyped_storage().data_ptr())
    return param if param is not None and param.dtype == tensor.dtype else None


def _pack(by_address: dict[int, Zero3Param], tensor: torch.Tensor) -> _View | _Whole:
    if (param := _viewed(by_address, tensor)) is None:
        return _Whole(tensor, torch_private.version_of(tensor))
    return _View(param, tensor.size(), tensor.stride(), int(tensor.storage_offset() - param.storage_offset()))


def _unpack(packed: _View | _Whole) -> torch.Tensor:
    if isinstance(packed, _Whole):
        if torch_private.version_of(packed.tensor) != packed.version:
            raise RuntimeError("a tensor that backward needs has been modified by an inplace operation")
        return packed.tensor
    param = packed.param
    with gathered_for_one_node(param):
        view: torch.Tensor = param.data.as_strided(packed.size, packed.stride, param.storage_offset() + packed.offset)
    return view
