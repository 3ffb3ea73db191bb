"""Finds the waits and fences in the source by their names, so that no list of them can go stale."""

import ast
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

FENCE_NAME = r"_?wait(_\w+)?|synchronize|record_stream|_record_gradient_stream"
SLEEP = "self.stopped.wait"  # the stall watch's thread, between its looks: it orders nothing


class Fence(NamedTuple):
    module: str
    line: int
    source: str

    def __str__(self) -> str:
        return f"{self.module.rpartition('.')[2]}.py:{self.line}  {self.source}"


def find_fences(root: Path, files: Iterable[Path]) -> list[Fence]:
    """Raises ValueError for a fence that isn't a statement of its own, since that couldn't be taken out."""
    fences = []
    for path in files:
        module = ".".join(path.relative_to(root).with_suffix("").parts)
        nodes = list(ast.walk(ast.parse(path.read_text())))
        statements = {
            node.value.func: node for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        }
        for node in nodes:
            if isinstance(node, ast.Name | ast.Attribute):
                name = node.id if isinstance(node, ast.Name) else node.attr
                if re.fullmatch(FENCE_NAME, name) and ast.unparse(node) != SLEEP:
                    if node not in statements:
                        raise ValueError(f"{path}:{node.lineno}: call {name} in a statement of its own")
                    fences.append(Fence(module, statements[node].lineno, ast.unparse(statements[node])))
    return sorted(fences)
