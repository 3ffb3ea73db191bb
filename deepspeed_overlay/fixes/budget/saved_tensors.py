# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps what a block saves for backward under torch's non-reentrant checkpointing, so that it isn't recomputed.

Checkpointing goes on as ever: it gives autograd a placeholder for each saved tensor, and recomputes the block when
backward first asks for one. We keep each tensor beside its placeholder, and answer in checkpointing's place. So the
graph and the order of its sums are the same as with recomputation, and dropping the tensors at any time brings that
back.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from ..common import torch_private

ViewFinder = Callable[[torch.Tensor], Callable[[], torch.Tensor] | None]
"""For a view of a gathered weight, gives a function that makes the view again from a later gather. Else gives None."""


class SavedTensors:
    """The tensors that one call of a block has saved. The graph owns them, and frees each as backward passes it."""

    def __init__(self, find_view: ViewFinder, uncounted: Collection[int]) -> None:
        """``uncounted`` are the addresses of the weights and the inputs, which are in memory anyway."""
        self._find_view = find_view
        self._storages = set(uncounted)
        self._entries: list[weakref.ref[_Entry]] = []
        self.nbytes = 0

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        pack, unpack = torch_private.saving_hooks()

        @functools.wraps(pack)  # ``is_checkpointing`` goes by its name
        def keep(tensor: torch.Tensor) -> _Entry:
            entry = _Entry(self, functools.partial(unpack, pack(tensor)))
            self._keep(entry, tensor.detach())
            return entry

        with torch.autograd.graph.saved_tensors_hooks(keep, _Entry.value):
            yield

    def drop(self) -> None:
        self.nbytes = 0
        while self._entries:
            if (entry := self._entries.pop()()) is not None:
                entry.tensor = entry.make_view = None

    def _keep(self, entry: "_Entry", tensor: torch.Tensor) -> None:
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
            return  # its size is unknown, so it will be recomputed
        self._entries.append(weakref.ref(entry))
        if (make_view := self._find_view(tensor)) is not None:
            entry.make_view = make_view
            return
        entry.tensor, entry.version = tensor, torch_private.version_of(tensor)
        if (storage := tensor.untyped_storage()).data_ptr() not in self._storages:
            self._storages.add(storage.data_ptr())
            self.nbytes += storage.nbytes()


class _Entry:
    """What autograd holds for one saved tensor."""

    __slots__ = ("_owner", "_recompute", "tensor", "version", "make_view", "__weakref__")

    def __init__(self, owner: SavedTensors, recompute: Callable[[], Any]) -> None:
        self._owner, self._recompute = owner, recompute
        self.tensor: torch.Tensor | None = None
        self.version = 0
        self.make_view: Callable[[], torch.Tensor] | None = None

    def value(self) -> Any:
        if self.make_view is not None:
            return self.make_view()
        tensor, self.tensor = self.tensor, None  # a fused backward may write to it, so a second backward recomputes
        if tensor is not None and torch_private.version_of(tensor) == self.version:
            return tensor
        self._owner.drop()  # recomputing makes the others too
        return self._recompute()
