# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Notices a script's reads of a released ZeRO-3 weight, and its edits of a gathered one.

Each watch gives the weight a subclass of its own class for as long as the watch lasts.

Note [Reads and edits]
    Stock leaves the last layers gathered from their forward until their backward. A script can read them in that time,
    and backward sees what forward has written to them, as a pruning mask does. We release those weights, so a read
    gathers the weight again before it runs, and a copy that was edited is not released. A reader that
    ignores the weight's class, as TorchScript does, gets an error.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..common import torch_private
from ..common.sharded_params import NOT_AVAILABLE, no_data
from ..common.upstream_types import Zero3Param
from .operations import name_of_operation, operands_touched
from .subclasses import Watched, add_mixin, remove_mixin

_OF_THE_SHAPE = {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "nbytes", "stride", "__len__"}
_UNSEEN_READ = (
    "This is a weight that ZeRO-3 has released until backward, and it was given straight to torch.tensor, TorchScript "
    "or an extension. Pass `weight[...]` instead, which gathers it."
)
_DATA: Any = torch.Tensor.data


class Released(Watched):
    """A weight that we have released and stock would have gathered. It has its true shape, and reports a read."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of_operation(func), kwargs or {}
        if name in _OF_THE_SHAPE and args and isinstance(args[0], Released):
            stand_in = torch.empty(vars(args[0])["ds_shape"], dtype=args[0].dtype, device="meta")  # type: ignore[attr-defined]
            return func(stand_in, *args[1:], **kwargs)
        finds_its_node = name in ("view_as", "expand_as") and args[0] is args[-1]
        operands = () if finds_its_node else operands_touched(func, args, kwargs)
        if not (released := [operand for operand in operands if isinstance(operand, Released)]):
            with torch_private.without_subclasses():
                return func(*args, **kwargs)
        for param in released:
            if isinstance(param, Released) and (on_read := vars(param)["ds_on_read"]()) is not None:
                on_read(param)
            stop_watching_reads(param)
        return func(*args, **kwargs)  # now with whatever their own classes do


def stop_watching_reads(param: Any) -> None:
    if isinstance(param, Released):
        remove_mixin(param, Released)
        if vars(param)["ds_status"] is NOT_AVAILABLE:
            param.data = no_data(param.dtype, param.device)  # type: ignore[attr-defined]


@functools.cache
def _unreadable(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch_private.unreadable_tensor(dtype, device, _UNSEEN_READ)


class ReadWatch:
    """The released weights whose reads are reported."""

    def __init__(self) -> None:
        self._on_read: Callable[[], Any] = lambda: None
        self._watched: dict[int, Zero3Param] = {}

    def report_to(self, on_read: Callable[[Zero3Param], None]) -> None:
        """``on_read`` is a method. It gets the weight before the operation does, and may gather it."""
        self._on_read = weakref.WeakMethod(on_read)  # a weight doesn't keep its engine

    def watch(self, param: Zero3Param) -> None:
        self._watched[param.ds_id] = param
        vars(param)["ds_on_read"] = self._on_read
        param.data = _unreadable(param.dtype, param.device)
        add_mixin(param, Released)

    def clear(self) -> None:
        while self._watched:
            stop_watching_reads(self._watched.popitem()[1])


class _InUse(Watched):
    """A weight in a module's call. A write through ``.data`` raises the version of that alias only."""

    @property
    @torch.compiler.disable
    def data(self) -> Any:
        alias = _DATA.__get__(self)
        vars(self).setdefault("ds_aliases", []).append(alias)
        return alias

    @data.setter
    @torch.compiler.disable
    def data(self, value: torch.Tensor) -> None:
        vars(self).setdefault("ds_aliases", []).append(None)
        _DATA.__set__(self, value)


class EditWatch:
    """The weights that modules are using, and those whose gathered copies the script has changed in this pass."""

    def __init__(self) -> None:
        self.edited: dict[int, Zero3Param] = {}  # by ds_id
        self._versions: dict[int, int] = {}

    def begin(self, params: Iterable[Zero3Param]) -> None:
        for param in params:
            if not param.ds_persist and param.ds_id not in self._versions:
                self._versions[param.ds_id] = torch_private.version_of(param)
                add_mixin(param, _InUse)

    def end(self, params: Iterable[Zero3Param]) -> None:
        for param in params:
            if param.ds_id in self._versions:
                if self.is_edited(param):
                    self.edited[param.ds_id] = param
                del self._versions[param.ds_id]
                vars(param).pop("ds_aliases", None)
                remove_mixin(param, _InUse)

    def is_edited(self, param: Zero3Param) -> bool:
        version, aliases = torch_private.version_of(param), vars(param).get("ds_aliases")
        if param.ds_id in self.edited or self._versions.get(param.ds_id, version) != version:
            return True
        return aliases is not None and any(
            alias is None or (not alias.is_inference() and torch_private.version_of(alias)) for alias in aliases
        )
