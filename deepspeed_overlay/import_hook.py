"""Applies each fix as soon as the import of its module finishes. Installed by the .pth file."""

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every interpreter start
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_DEEPSPEED = "deepspeed"
_NEIGHBOURS = _STATE_DICT, _ACCELERATE, _LAUNCHER = (
    "torch.distributed.checkpoint.state_dict",
    "accelerate.utils.dataclasses",
    "deepspeed.launcher.runner",
)
_native_writers: dict[str, str] = {}  # by module, and only under ds_overlay compare


class OverlayFinder:
    """Lets the other finders locate a module that we fix, then appends the fix to its loader."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != _DEEPSPEED and name not in _NEIGHBOURS and name not in _native_writers:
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
            from .observe.steps import observe_if_asked

            activate_or_warn()
            observe_if_asked()
        else:
            _fix_neighbour(module)

    loader.exec_module = exec_module


def _fix_neighbour(module: "ModuleType") -> None:
    if module.__name__ == _STATE_DICT:
        from .compat.fsdp2_cache import remove_cache

        remove_cache(module)
    elif module.__name__ == _ACCELERATE:
        from .compat.accelerate_auto import spare_our_block

        spare_our_block(module)
    elif module.__name__ == _LAUNCHER:
        from .compat.launcher_exports import export_our_settings

        export_our_settings(module)
    elif hasattr(module, writer := _native_writers.get(module.__name__, "")):
        from .observe import file_guard, steps

        steps.wrap(module, writer, file_guard.native_write)


def install() -> None:
    if not any(isinstance(finder, OverlayFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, OverlayFinder())
    if os.environ.get("DS_OVERLAY_TRIAL") and not _native_writers:
        from .observe import file_guard

        file_guard.install()
        _native_writers.update(
            {"torch": "save", "safetensors": "serialize_file", "safetensors.torch": "serialize_file"}
        )
    for name in (*_NEIGHBOURS, *_native_writers):
        if name in sys.modules:
            _fix_neighbour(sys.modules[name])
