"""Decides which route is in force, and sets the seams when that route is the overlay."""

import enum
import importlib
import importlib.util
import os
import re
import sys

from . import UnsupportedDeepSpeedError, seams
from .compat.tested import DIGESTS
from .fixes.common.settings import switched_off

SUPPORTED_VERSIONS = tuple(DIGESTS)

_MIRRORS = (
    "config",
    "engine",
    "pipe.module",
    "pipe.topology",
    "utils",
    "zero.linear",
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
    if tree_has("common.settings"):
        return Route.PATCHES
    return Route.OVERLAY if seams.installed() else Route.STOCK


def tree_has(mechanism: str) -> bool:
    """Whether the patch series has added this module to DeepSpeed itself."""
    try:
        return importlib.util.find_spec(f"deepspeed.runtime.zero.fixes.{mechanism}") is not None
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
        importlib.import_module(".compat.backports", __package__)
        for mirror in _MIRRORS:
            importlib.import_module(f".runtime.{mirror}", __package__)
    except (ImportError, AttributeError) as error:
        raise _unsupported(f"found DeepSpeed {version}, but its source differs from that release ({error})") from error
    seams.install()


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
