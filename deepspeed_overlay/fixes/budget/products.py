# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps the matrix products of a block's forward, so that its recomputation needn't multiply again.

The recomputation still runs, with its hooks, its collectives and its order of sums. So this serves any kind of
checkpointing, and saves most of the device's time, though none of the host's.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ..common import torch_private

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)

_Kernel = Callable[[], Any]


class Intercepting(torch_private.DispatchMode):
    """A context in which ``handle`` makes each call of the chosen operators. It gets a key for the call too."""

    def __init__(self, is_chosen: Callable[[Any], bool], handle: Callable[[Hashable, _Kernel], Any]) -> None:
        super().__init__()
        self._is_chosen, self._handle = is_chosen, handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types or not self._is_chosen(func):
            return func(*args, **(kwargs or {}))
        layouts = tuple((arg.shape, arg.stride(), arg.dtype) for arg in args if _is_dense(arg))
        return self._handle((func, layouts), lambda: func(*args, **(kwargs or {})))


class Products:
    """The outputs of the matrix multiplications in one call of a block, in their order."""

    def __init__(self) -> None:
        self._products: deque[tuple[Hashable, torch.Tensor]] = deque()
        self.nbytes = 0

    def recording(self) -> contextlib.AbstractContextManager[Any]:
        return Intercepting(_PRODUCTS.__contains__, self._record)

    def replaying(self) -> contextlib.AbstractContextManager[Any]:
        return Intercepting(_PRODUCTS.__contains__, self._replay)

    def drop(self) -> None:
        self._products.clear()
        self.nbytes = 0

    def _record(self, call: Hashable, multiply: _Kernel) -> Any:
        if _is_dense(product := multiply()):
            self._products.append((call, product.clone()))  # a custom kernel may write to the original unseen
            self.nbytes += product.nbytes
        return product

    def _replay(self, call: Hashable, multiply: _Kernel) -> Any:
        if not self._products or self._products[0][0] != call:
            self.drop()
            return multiply()
        return self._products.popleft()[1]


class Fingerprints:
    """The sums of the products and the random numbers of one run of a block. They tell whether two runs are alike."""

    def __init__(self) -> None:
        self.nbytes = 0  # of the tensors that were summed
        self._calls: list[Hashable] = []
        self._sums: list[torch.Tensor] = []

    def recording(self) -> contextlib.AbstractContextManager[Any]:
        return Intercepting(
            lambda func: func in _PRODUCTS or torch.Tag.nondeterministic_seeded in func.tags, self._note
        )

    def begins_with(self, other: "Fingerprints") -> bool:
        """A recomputation may stop early."""
        pairs = zip(self._sums, other._sums, strict=False)
        return self._calls[: len(other._calls)] == other._calls and all(torch.equal(*pair) for pair in pairs)

    def _note(self, call: Hashable, kernel: _Kernel) -> Any:
        result = kernel()
        if _is_dense(first := result[0] if isinstance(result, tuple | list) else result):
            self._calls.append(call)
            self._sums.append(fingerprint(first))
            self.nbytes += first.nbytes
        return result


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """A few numbers that any likely change to ``tensor`` would change."""
    flat = tensor.detach().reshape(-1)
    parts = (flat, flat[::3], flat[1::7]) if not flat.is_complex() else (flat.abs(),)
    return torch.stack([part.sum(dtype=torch.float32) for part in parts]).nan_to_num()


def _is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
