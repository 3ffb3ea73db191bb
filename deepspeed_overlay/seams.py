"""Sets a fix's seams on upstream's classes and modules, all of them or none.

Importing a mirror or an adapter only declares its seams. Nothing of DeepSpeed is read or changed before ``install``.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from packaging.version import Version

Stock = Callable[..., Any]
Releases = Mapping[str, str]
"""Fix or repair -> the tested release that it takes this build of DeepSpeed for."""

_Seam = TypeVar("_Seam", bound=Stock)
_ABSENT = object()


class _Change(NamedTuple):
    """One member that a seam sets on a class or a module of DeepSpeed."""

    seams: "Seams"
    owner: Any
    name: str
    make: Callable[[Any], Any]  # from what is there
    needs_member: bool = True


_changes: list[_Change] = []
_moves: list[tuple["Seams", Any, str, str | None]] = []
_underneath: dict[Stock, Stock] = {}
_installed: dict[str, str] = {}
_left_out: dict[str, str] = {}


@dataclasses.dataclass(frozen=True)
class Seams:
    """Those that are set if one of ``fixes`` is, and takes this build for a release in the range."""

    fixes: tuple[str, ...]
    oldest: str = "0"
    newest: str | None = None

    def __or__(self, other: "Seams") -> "Seams":
        return Seams(self.fixes + other.fixes)

    def up_to(self, newest: str, since: str = "0") -> "Seams":
        return Seams(self.fixes, since, newest)

    def users(self, releases: Releases) -> list[str]:
        return [fix for fix in self.fixes if fix in releases and self._covers(releases[fix])]

    def around(self, owner: Any, name: str) -> Callable[[_Seam], _Seam]:
        """The decorated function stands in for ``owner.name``. Its first argument is what was there before."""

        def declare(seam: _Seam) -> _Seam:
            def make(stock: Stock) -> Stock:
                _underneath[seam] = stock
                return standing_in(seam, stock)

            self.derive(owner, name, make)
            return seam

        return declare

    def derive(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        _changes.append(_Change(self, owner, mangled(owner, name), make))

    def replace(self, owner: Any, name: str, value: object) -> None:
        self.derive(owner, name, lambda _: value)

    def supply(self, owner: Any, name: str, value: object) -> None:
        """Adds a member, unless this build has it. A class's value is the default for its instances."""
        _changes.append(_Change(self, owner, name, lambda own: value if own is _ABSENT else own, needs_member=False))

    def move(self, owner: Any, name: str, to: str | None) -> None:
        """These releases have no ``owner.name``. Its seams go on another method, or have nothing to do."""
        _moves.append((self, owner, name, to))

    def _covers(self, release: str) -> bool:
        return Version(self.oldest) <= Version(release) <= Version(self.newest or release)


RING = Seams(("reduce_ring",))
RELEASE = Seams(("event_release",))
FREE = Seams(("free_on_delete",))
OFFLOAD = Seams(("offload_update",))  # an engine gets it only together with the seams of its stage
ANY = RING | RELEASE | FREE


def standing_in(seam: Stock, stock: Stock) -> Stock:
    """It looks like ``stock``, and calls ``seam`` with that first."""
    return functools.wraps(stock)(lambda *args, **kwargs: seam(stock, *args, **kwargs))


def underneath(seam: Stock) -> Stock:
    """The method that ``seam`` stands in for."""
    return _underneath[seam]


def mangled(owner: Any, name: str) -> str:
    """The attribute that ``self.name`` means inside the body of ``owner``."""
    return f"_{owner.__name__}{name}" if name.startswith("__") and not name.endswith("__") else name


def needed(releases: Releases) -> list[_Change]:
    """In the order of their declaration, so each goes around those before it."""
    moves = {(owner, name): to for seams, owner, name, to in _moves if seams.users(releases)}
    changes = (change for change in _changes if change.seams.users(releases))
    places = ((c, moves.get((c.owner, c.name), c.name) if c.needs_member else c.name) for c in changes)
    return [change._replace(name=name) for change, name in places if name is not None]


def install(releases: Releases, reasons: Mapping[str, str]) -> None:
    """``reasons`` says why each other fix is left out. One that needs a member which DeepSpeed lacks joins them."""
    releases = releases if ANY.users(releases) else {}  # the repairs need the adapters that come with any fix
    values: dict[tuple[Any, str], Any] = {}
    for seams, owner, name, make, needs_member in needed(releases):
        before = values.get((owner, name), getattr(owner, name, _ABSENT))
        if before is _ABSENT and needs_member:
            lacking = dict.fromkeys(seams.users(releases), f"this DeepSpeed lacks {name} in {owner.__name__}")
            install({fix: release for fix, release in releases.items() if fix not in lacking}, {**reasons, **lacking})
            return
        if (after := make(before)) is not before:
            values[owner, name] = after
    for (owner, name), value in values.items():
        setattr(owner, name, value)
    _installed.update(releases)
    _left_out.clear()
    _left_out.update(reasons)


def installed() -> Releases:
    return _installed


def left_out() -> Mapping[str, str]:
    """Fix -> why."""
    return _left_out
