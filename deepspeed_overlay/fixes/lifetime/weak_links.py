# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""References that don't keep a model or its engine alive."""

import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any


class Tether:
    """Calls ``function`` for as long as ``owner`` lives, and keeps neither alive.

    The owner holds the function, where the garbage collector can see it, until the tether goes.
    """

    def __init__(self, owner: Any, function: Callable[..., Any]) -> None:
        self._owner = weakref.ref(owner)
        vars(owner).setdefault("_tethered", weakref.WeakKeyDictionary())[self] = function

    def __call__(self, *args: Any) -> Any:
        owner = self._owner()
        return None if owner is None else owner._tethered[self](*args)

    def __deepcopy__(self, memo: object) -> "Tether":
        return self  # as a function does


def weakly_bound(method: types.MethodType) -> Callable[..., Any]:
    """A method that its object can store without making a cycle."""
    function, reference = method.__func__, weakref.ref(method.__self__)
    return lambda *args, **kwargs: function(reference(), *args, **kwargs)


class WeakStack:
    """A stack from which an item disappears when nothing else refers to it."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Any]] = []

    def append(self, item: Any) -> None:
        reference = weakref.ref(item)  # first: it can start a collection, whose finalizers replace the list
        self._references.append(reference)

    def pop(self) -> Any:
        while (item := self._references.pop()()) is None:
            pass
        return item

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())

    def __getitem__(self, index: int) -> Any:
        return self._items()[index]

    def __delitem__(self, index: int) -> None:
        items = self._items()
        del items[index]
        self._references = list(map(weakref.ref, items))

    def _items(self) -> list[Any]:
        items = [item for reference in self._references if (item := reference()) is not None]
        self._references = list(map(weakref.ref, items))
        return items
