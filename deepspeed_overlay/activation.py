"""Decides which route is in force, and sets the seams when that route is the overlay."""

import enum
import importlib
import importlib.util
import os
import re
import sys
from typing import Any

from . import UnsupportedDeepSpeedError, seams
from .releases.tested import DIGESTS
from .runtime.zero.overlay_settings import switched_off

SUPPORTED_VERSIONS = tuple(DIGESTS)

_MIRRORS = (
    "base_optimizer",
    "config",
    "engine",
    "pipe",
    "zero.stage_1_and_2",
    "zero.stage3",
    "zero.parameter_offload",
    "zero.partition_parameters",
    "zero.partitioned_param_coordinator",
)


class Route(enum.Enum):
    STOCK = "stock"
    OVERLAY = "overlay"
    PATCHES = "patches"


def current_route() -> Route:
    """The route in force in this process. DeepSpeed must be importable."""
    if switched_off():
        return Route.STOCK
    if tree_has("overlay_settings"):
        return Route.PATCHES
    return Route.OVERLAY if seams.installed() else Route.STOCK


def tree_has(mechanism: str) -> bool:
    """Whether the patch series has added this module to DeepSpeed itself."""
    try:
        return importlib.util.find_spec(f"deepspeed.runtime.zero.{mechanism}") is not None
    except ModuleNotFoundError:
        return False


def activate() -> None:
    if switched_off():
        return
    try:
        version = importlib.import_module("deepspeed").__version__
    except ImportError as error:
        raise _unsupported(f"DeepSpeed can't be imported ({error})") from error
    if current_route() is not Route.STOCK:
        return
    if version.partition("+")[0] not in SUPPORTED_VERSIONS:
        raise _unsupported(f"found DeepSpeed {version}", _advice(version))
    try:
        importlib.import_module(".releases.backports", __package__)
        for mirror in _MIRRORS:
            importlib.import_module(f".runtime.{mirror}", __package__)
    except (ImportError, AttributeError) as error:
        raise _unsupported(f"found DeepSpeed {version}, but its source differs from that release ({error})") from error
    seams.replace_global(
        importlib.import_module(".runtime.zero.overlay_report", __package__), "more_obstacles", _obstacles
    )
    seams.install()


def changed_function(fix: str) -> str | None:
    """Something that ``fix`` leans on, and that this build of a supported release has changed."""
    from .releases.source_check import first_change

    return first_change(fix, DIGESTS[sys.modules["deepspeed"].__version__.partition("+")[0]][fix])


def _obstacles(engine: Any, optimizer: Any, fix: str) -> dict[str, object]:
    from .releases.backports import obstacles

    changed = changed_function(fix)
    return {f"this build's changes to {changed}": changed, **obstacles(engine, optimizer, fix)}


def activate_or_warn() -> None:
    """The hook's form of ``activate``: the user's ``import deepspeed`` must succeed whatever we find."""
    try:
        activate()
    except (UnsupportedDeepSpeedError, ValueError) as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"deepspeed-overlay: {error} Running stock DeepSpeed.", file=sys.stderr)


def _advice(version: str) -> str:
    def numbers(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text.partition("+")[0])[:3]]

    later = [supported for supported in SUPPORTED_VERSIONS if numbers(supported) > numbers(version)]
    return f" The nearest upgrade is `pip install deepspeed=={later[0]}`." if later else ""


def _unsupported(finding: str, advice: str = "") -> UnsupportedDeepSpeedError:
    supported = ", ".join(SUPPORTED_VERSIONS)
    return UnsupportedDeepSpeedError(f"{finding}; supported: {supported}. No fix was applied.{advice}")
