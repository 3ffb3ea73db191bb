"""Runs Python afresh, for behaviour that is decided once per process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from deepspeed_overlay.activation import Route, current_route

from . import subject  # noqa: F401 (puts the fixes in force, so that the route is known)

ROOT = Path(__file__).parents[2]
HOOK = "import deepspeed_overlay.import_hook; deepspeed_overlay.import_hook.install()\n"

overlay_route = pytest.mark.skipif(current_route() is not Route.OVERLAY, reason="needs an unpatched DeepSpeed")
patches_route = pytest.mark.skipif(current_route() is not Route.PATCHES, reason="needs --route patches")


def python(*arguments, first_on_path=None, **variables):
    """Finds what this process finds, but reads no .pth file: a test that wants the hook starts with `HOOK`."""
    path = os.pathsep.join(map(str, filter(None, [first_on_path, ROOT, *sys.path])))
    env = {**os.environ, "PYTHONPATH": path, "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", **variables}
    return subprocess.run([sys.executable, "-S", *arguments], env=env, capture_output=True, text=True, timeout=300)


def other_release(folder, version):
    """A package that passes for that release of DeepSpeed until something looks inside."""
    (folder / "deepspeed").mkdir()
    (folder / "deepspeed/__init__.py").write_text(f"__version__ = {version!r}\n")
    return folder
