# SPDX-License-Identifier: Apache-2.0
"""Keeps the views that autograd saves, as in ``x @ w.t()``, from holding a released weight in memory.

Each such view is swapped for its shape and offset, and is cut again from the weight that backward gathers. No storage
is ever freed under a tensor, so a view that the user holds stays valid.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus


class _View(NamedTuple):
    param: Any
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


def has_views(param: torch.Tensor) -> bool:
    """Whether another tensor lives in the storage of ``param``."""
    storage = param.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # it, and ``storage``


def unpin_saved_views(params: Sequence[Any], outputs: Sequence[torch.Tensor], first_node: int) -> None:
    """``params`` are gathered. Covers the nodes that lead to ``outputs``, from the sequence number ``first_node``."""
    by_address = {param.untyped_storage().data_ptr(): param for param in params}
    for saved in _saved_tensors(outputs, first_node):
        # Other hooks, such as checkpointing's, may hold it. Before torch 2.8 there is no way to look, and it stays.
        tensor = saved.data if getattr(saved, "unpack_hook", True) is None else None
        # A parameter saved as itself follows its gathers, and has another type.
        if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_complex():
            param = by_address.get(tensor.untyped_storage().data_ptr())
            if param is not None and param.dtype == tensor.dtype:
                saved.register_hooks(functools.partial(_pack, param), _unpack)


def is_released(weight: torch.Tensor) -> bool:
    return getattr(weight, "ds_status", None) is ZeroParamStatus.NOT_AVAILABLE  # checkpointing gives a plain tensor


@contextlib.contextmanager
def gathered_for_one_node(weight: Any) -> Iterator[None]:
    """A node that runs outside its module's backward finds ``weight`` released, and leaves it so."""
    if not is_released(weight):
        yield
        return
    weight.all_gather()
    try:
        yield
    finally:
        weight.partition()


def _saved_tensors(outputs: Sequence[torch.Tensor], first_node: int) -> Iterator[Any]:
    todo: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while todo:
        node = todo.pop()
        if node is None or node in seen or node._sequence_nr() < first_node:
            continue
        seen.add(node)
        todo.extend(child for child, _ in node.next_functions)
        for name in _saved_names(node.__class__):
            try:
                saved = getattr(node, name)
            except RuntimeError:
                continue  # a backward inside the module has freed it
            yield from saved if isinstance(saved, tuple) else [saved]


@functools.lru_cache(maxsize=1024)
def _saved_names(node_class: type) -> list[str]:
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def _pack(param: Any, view: torch.Tensor) -> _View:
    return _View(param, view.size(), view.stride(), int(view.storage_offset() - param.storage_offset()))


def _unpack(packed: _View) -> torch.Tensor:
    param = packed.param
    with gathered_for_one_node(param):
        view: torch.Tensor = param.data.as_strided(packed.size, packed.stride, param.storage_offset() + packed.offset)
    return view
