"""Decides which route is in force, and sets the seams when that route is the overlay."""

import enum
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from . import UnsupportedDeepSpeedError, seams
from .compat import source_check
from .compat.footing import FOOTING, Member
from .fixes.common.settings import required, switched_off

if TYPE_CHECKING:
    from .compat.repairs import Repair

SUPPORTED_VERSIONS = source_check.RELEASES

_MOST_NAMED = 5
_MIRRORS = (
    "config",
    "engine",
    "pipe.module",
    "pipe.topology",
    "zero.linear",
    "zero.stage_1_and_2",
    "zero.stage3",
    "zero.parameter_offload",
    "zero.partition_parameters",
    "zero.partitioned_param_coordinator",
)


class Route(enum.Enum):
    """The way in which the fixes reach this process, if they do."""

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
        deepspeed = importlib.import_module("deepspeed")
    except ImportError as error:
        raise _unsupported(f"DeepSpeed can't be imported ({error})") from error
    if current_route() is not Route.STOCK:
        return
    version = deepspeed.__version__
    if _numbers(version) < _numbers(SUPPORTED_VERSIONS[0]):
        raise _unsupported(f"found DeepSpeed {version}", _advice(version))
    package = Path(str(deepspeed.__file__)).parent
    releases: dict[str, str] = {}
    reasons: dict[str, str] = {}
    try:
        for fix, members in FOOTING.items():
            release, difference = _closest_release(members, package, version)
            (reasons if difference else releases)[fix] = difference or release
        for name, repair in _declare_seams().items() if releases else ():
            release, difference = _closest_release(repair.members, package, version)
            if repair.seams.users({name: release}):
                (reasons if difference else releases)[name] = difference or release
        source_check.forget_sources()
        seams.install(releases, reasons)
    except (ImportError, AttributeError) as error:
        raise _unsupported(f"found DeepSpeed {version}, but its source differs from that release ({error})") from error
    if not seams.installed():
        why = "; ".join(f"for {fix}, {reason}" for fix, reason in seams.left_out().items())
        raise _unsupported(f"found DeepSpeed {version}, but no fix fits it ({why})", _advice(version))


def _declare_seams() -> Mapping[str, "Repair"]:
    """Imports the adapters, the repairs and the mirrors, whose seams go around each other in that order."""
    importlib.import_module(".compat.adapters", __package__)
    from .compat.repairs import REPAIRS

    for mirror in _MIRRORS:
        importlib.import_module(f".runtime.{mirror}", __package__)
    return REPAIRS


def _closest_release(members: list[Member], package: Path, version: str) -> tuple[str, str]:
    """The tested release whose ``members`` are most like this build's, and in what they differ, if they do."""
    release, changed = source_check.closest_release(members, package, ".".join(map(str, _numbers(version))))
    named = ", ".join(map(str, changed[:_MOST_NAMED]))
    more = f" and {len(changed) - _MOST_NAMED} more" * (len(changed) > _MOST_NAMED)
    return release, f"this DeepSpeed differs from {release} in {named}{more}" if changed else ""


def activate_or_warn() -> None:
    """The hook's form of ``activate``, which warns of a DeepSpeed that can't be fixed.

    The user's ``import deepspeed`` fails only if the fixes are required, or if ``DS_OVERLAY`` has an unknown value.
    """
    switched_off()  # raises for an unknown value, which may be a misspelling of "require"
    try:
        activate()
    except (UnsupportedDeepSpeedError, ValueError) as error:
        if required():
            raise UnsupportedDeepSpeedError(f"DS_OVERLAY=require, but {error}") from None
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"deepspeed-overlay: {error} Running stock DeepSpeed.", file=sys.stderr)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version.partition("+")[0])[:3]]


def _advice(version: str) -> str:
    later = [supported for supported in SUPPORTED_VERSIONS if _numbers(supported) > _numbers(version)]
    return f" The nearest upgrade is `pip install deepspeed=={later[0]}`." if later else ""


def _unsupported(finding: str, advice: str = "") -> UnsupportedDeepSpeedError:
    oldest, second, *_, newest = SUPPORTED_VERSIONS
    supported = f"{oldest}, and {second} to {newest}"
    return UnsupportedDeepSpeedError(f"{finding}; supported: {supported}. No fix was applied.{advice}")
