"""Finds the tested release whose footing this build of DeepSpeed has, or else what the build has changed.

It reads the source, so it sees what a fork has edited, and not what a script replaces while it runs.
"""

import ast
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .footing import Member

TESTED_FILE = Path(__file__).with_name("tested.json")
"""The tested releases, the oldest first, with ``files_digest``. Then each member's digest, where it has changed."""

ABSENT = ""
_TESTED = json.loads(TESTED_FILE.read_text())
FILES_DIGESTS: dict[str, str] = _TESTED["releases"]
RELEASES = tuple(FILES_DIGESTS)
_TESTED_FILES = frozenset(key.split()[0] for key in _TESTED["digests"])

_LOGGING = {"logger", "print", "print_rank_0", "log_dist", "print_dist", "see_memory_usage", "warnings"}


class Match(NamedTuple):
    """The tested release that is most like this build, and the members in which the two differ."""

    release: str
    changed: list[Member]


def closest_release(members: Iterable[Member], package: Path, version: str) -> Match:
    """Of equally close ones, the last up to ``version``: the build's own, or the one that it has grown from."""
    if FILES_DIGESTS.get(version) == files_digest(package):  # parsing them takes a second
        return Match(version, [])
    found = {member: digest(member, package) for member in members}
    own = RELEASES.index(version) if version in RELEASES else len(RELEASES)
    matches = (
        Match(release, [member for member in found if found[member] != tested_digests(member).get(release)])
        for release in (*reversed(RELEASES[: own + 1]), *RELEASES[own + 1 :])
    )
    return min(matches, key=lambda match: len(match.changed))


@functools.cache
def tested_digests(member: Member) -> dict[str, str]:
    """By release."""
    changes, digests, latest = _TESTED["digests"].get(member.key, {}), {}, ABSENT
    for release in RELEASES if changes else ():
        digests[release] = latest = changes.get(release, latest)
    return digests


@functools.cache
def files_digest(package: Path, files: frozenset[str] = _TESTED_FILES) -> str:
    return hashlib.sha256(b"".join(_text(package / file) for file in sorted(files))).hexdigest()[:16]


def digest(member: Member, package: Path) -> str:
    """Blind to layout, comments, docstrings, annotations and messages, and the same on every Python."""
    path = package / member.file
    if member.part == "name":
        return "there" if member.name in _names(path) else ABSENT
    parts = [node.args if member.part == "signature" else node for node in _functions(path).get(member.name, ())]
    return hashlib.sha256(" ".join(_words(parts)).encode()).hexdigest()[:8] if parts else ABSENT


def forget_sources() -> None:
    files_digest.cache_clear()
    _names.cache_clear()
    _functions.cache_clear()


def _text(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


@functools.lru_cache(maxsize=32)
def _names(path: Path) -> set[str]:
    return set(map(bytes.decode, set(re.findall(rb"\w+", re.sub(rb"#.*", b"", _text(path))))))


@functools.lru_cache(maxsize=32)
def _functions(path: Path) -> dict[str, list[ast.FunctionDef]]:
    """By ``name`` and by ``Class.name``."""
    functions: dict[str, list[ast.FunctionDef]] = {}
    for top in ast.parse(_text(path)).body:
        for node in top.body if isinstance(top, ast.ClassDef) else [top]:
            if isinstance(node, ast.FunctionDef):
                functions.setdefault(node.name, []).append(node)
                if isinstance(top, ast.ClassDef):
                    functions.setdefault(f"{top.name}.{node.name}", []).append(node)
    return functions


def _words(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from () if _is_prose(item) else _words(item)
    elif isinstance(node, ast.JoinedStr):
        yield "text"
    elif isinstance(node, ast.AST):
        yield f"{type(node).__name__}("
        for field, value in ast.iter_fields(node):
            if value not in (None, []) and field not in ("annotation", "returns", "msg", "kind", "ctx"):
                yield field
                yield from _words(value)
        yield ")"
    else:
        yield "text" if isinstance(node, str) and " " in node else repr(node)


def _is_prose(node: Any) -> bool:
    if not isinstance(node, ast.Expr):
        return False
    value = node.value
    called = value.func if isinstance(value, ast.Call) else None
    called = called.value if isinstance(called, ast.Attribute) else called
    return isinstance(value, ast.Constant) or (isinstance(called, ast.Name) and called.id in _LOGGING)
