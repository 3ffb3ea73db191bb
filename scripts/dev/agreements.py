"""Finds, by their names, the points at which the ranks learn something from each other."""

import ast
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_METHODS = ("differs", "intersection", "max", "min", "of_each_rank", "share", "start_max", "union")
_OWNERS = ("ranks", "self._ranks", "self._sender")
_DEADLOCK_CHECKS = ("block_until", "block_until_all_can_join")
_IMPLEMENTATIONS = ("rank_sync", "bucket_sender")  # which pass the calls on


class Agreement(NamedTuple):
    """A call that asks the other ranks, or a field of ZeRO-3's metadata."""

    name: str  # as tests/harness/disagreement.py takes it
    label: str  # which stays the same when lines move

    def __str__(self) -> str:
        return self.label


def find_agreements(root: Path, files: Iterable[Path]) -> list[Agreement]:
    found: list[Agreement] = []
    for path in sorted(path for path in files if path.stem not in _IMPLEMENTATIONS):
        module = ".".join(path.relative_to(root).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef) and node.name == "Status":
                fields = [
                    f"Status.{ast.unparse(line.target)}" for line in node.body if isinstance(line, ast.AnnAssign)
                ]
                found += map(Agreement, fields, fields)
            elif isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute) and _asks(method):
                argument = ast.unparse(node.args[0])[:24] if node.args else ""
                label = f"{path.stem}: {method.attr}({argument})"
                found.append(Agreement(f"{module}:{method.end_lineno}:{method.attr}", label))
    return found


def _asks(method: ast.Attribute) -> bool:
    return method.attr in _DEADLOCK_CHECKS or (method.attr in _METHODS and ast.unparse(method.value) in _OWNERS)
