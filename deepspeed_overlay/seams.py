"""Sets the mirror modules' functions on upstream's classes, all of them or none.

Importing a mirror only declares its seams, and fails if upstream lacks something that they need. Nothing of
DeepSpeed changes before ``install``.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

Stock = Callable[..., Any]
_Seam = TypeVar("_Seam", bound=Stock)

_declared: dict[tuple[object, str], object] = {}
_installed = False


def around(owner: type, name: str) -> Callable[[_Seam], _Seam]:
    """Declare that the decorated function stands in for ``owner.name``. Its first argument is the stock method."""
    name = mangled(owner, name)
    stock = declared(owner, name)

    def declare(seam: _Seam) -> _Seam:
        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            return seam(stock, *args, **kwargs)

        _declared[owner, name] = method
        return seam

    return declare


def declared(owner: type, name: str) -> Any:
    """What ``owner.name`` would be with the seams so far. So a backport counts as stock."""
    return _declared.get((owner, name)) or getattr(owner, name)


def unset_by_default(owner: type, name: str) -> None:
    """Declare an attribute that is None on each instance until a fix is attached to it."""
    _declared[owner, name] = None


def supply(owner: type, name: str, value: object) -> None:
    """Declare a member that only later releases have."""
    _declared[owner, name] = value


def replace_global(module: ModuleType, name: str, value: object) -> None:
    """Declare a new value for a global that ``module`` already has."""
    getattr(module, name)
    _declared[module, name] = value


def mangled(owner: type, name: str) -> str:
    """The attribute that ``self.name`` means inside the body of ``owner``."""
    return f"_{owner.__name__}{name}" if name.startswith("__") and not name.endswith("__") else name


def install() -> None:
    global _installed
    for (owner, name), value in _declared.items():
        setattr(owner, name, value)
    _installed = True


def installed() -> bool:
    return _installed
