"""Applies each fix as soon as the import of its module finishes. Installed by the .pth file."""

import sys

TYPE_CHECKING = False  # importing typing would slow every interpreter start
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_DEEPSPEED = "deepspeed"
_STATE_DICT = "torch.distributed.checkpoint.state_dict"


class OverlayFinder:
    """Lets the other finders locate a module that we fix, then appends the fix to its loader."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in (_DEEPSPEED, _STATE_DICT):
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
        if module.__name__ == _DEEPSPEED:  # a zip importer loads other modules too
            from .activation import activate_or_warn

            activate_or_warn()
        elif module.__name__ == _STATE_DICT:
            _cure_fsdp2(module)

    loader.exec_module = exec_module


def _cure_fsdp2(module: "ModuleType") -> None:
    from .fsdp2_cache import remove_cache

    remove_cache(module)


def install() -> None:
    if not any(isinstance(finder, OverlayFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, OverlayFinder())
    if _STATE_DICT in sys.modules:
        _cure_fsdp2(sys.modules[_STATE_DICT])
