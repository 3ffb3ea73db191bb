"""Activates the overlay as soon as ``import deepspeed`` finishes. Installed by the .pth file."""

import sys

TYPE_CHECKING = False  # importing typing would slow every interpreter start
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class DeepSpeedFinder:
    """Lets the other finders locate DeepSpeed, then appends the activation to its loader."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != "deepspeed":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            _activate_after(spec.loader)
        return spec


def _activate_after(loader: "Any") -> None:
    execute = loader.exec_module

    def exec_module(module: "ModuleType") -> None:
        execute(module)
        if module.__name__ == "deepspeed":  # a zip importer loads other modules too
            from .activation import activate_or_warn

            activate_or_warn()

    loader.exec_module = exec_module


def install() -> None:
    if not any(isinstance(finder, DeepSpeedFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, DeepSpeedFinder())
