# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tells when anything is about to look at the ZeRO-3 optimizer's sums of gradients."""

from collections import UserDict
from collections.abc import Callable
from typing import Any

from ..common import upstream_state

_HOLDERS = (upstream_state.GRADIENT_SUMS, "averaged_gradients", "grad_partitions_flat_buffers")


class _Watched(UserDict[Any, Any]):
    def __init__(self, real: dict[Any, Any], on_look: Callable[[], None]) -> None:
        self.real, self._on_look = real, on_look

    @property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        self._on_look()
        return self.real

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.data,)

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy


def watch_sums(optimizer: Any, on_look: Callable[[], None]) -> None:
    unwatch_sums(optimizer)
    for name in _HOLDERS:
        setattr(optimizer, name, _Watched(getattr(optimizer, name), on_look))


def unwatch_sums(optimizer: Any) -> bool:
    """Returns whether they were watched."""
    watched = {name: sums for name in _HOLDERS if isinstance(sums := getattr(optimizer, name), _Watched)}
    for name, sums in watched.items():
        setattr(optimizer, name, sums.real)
    return bool(watched)
