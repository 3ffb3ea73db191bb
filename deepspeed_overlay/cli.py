"""The ``ds_overlay`` command."""

import argparse
import contextlib
import platform
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from . import UnsupportedDeepSpeedError, activation, seams
from .activation import Route
from .fixes.common.settings import switched_off
from .report.errors import ReportError

# Fix -> (what it does, the modules that its patches add)
_FIXES = {
    "reduce_ring": (
        "ZeRO-1/2: half the bytes, and backward doesn't wait for them",
        ["reduce_ring.attach"],
    ),
    "event_release": ("ZeRO-3: bounded prefetch, memory released at events", ["event_release.attach"]),
    "free_on_delete": ("a deleted engine gives its memory back", ["free_on_delete.ownership"]),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ds_overlay", description="Event-ordered fixes for DeepSpeed's ZeRO.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "show versions, route and fixes; exit 0 only if the fixes are in force"
    commands.add_parser("status", help=summary, description=summary).set_defaults(run=lambda _: status())
    summary = "show what ZeRO costs, from profiler traces or memory snapshots"
    command = commands.add_parser("report", help=summary, description=summary)
    command.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a trace, a snapshot, or a folder of them"
    )
    command.add_argument("--baseline", nargs="+", type=Path, default=[], metavar="PATH", help="a run to compare with")
    command.add_argument("--plot", type=Path, metavar="FILE.png", help="also draw the timeline, or memory over time")
    command.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    command.set_defaults(run=_report)
    args = parser.parse_args(argv)
    return int(args.run(args))


def _report(args: argparse.Namespace) -> int:
    try:
        from .report.command import report

        report(args.paths, args.baseline, args.plot, args.json)
    except ModuleNotFoundError as error:
        problem = f"{error.name} is missing. Install the report's libraries: pip install '.[report]' in the checkout."
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except ReportError as error:
        problem = str(error)
    else:
        return 0
    print(f"ds_overlay report: {problem}", file=sys.stderr)
    return 1


def status() -> int:
    with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed logs to stdout while it is imported
        route, why_off = _find_route()
    rows = {
        "deepspeed-overlay": _version("deepspeed-overlay"),
        "deepspeed": getattr(sys.modules.get("deepspeed"), "__version__", None) or _version("deepspeed"),
        "torch": _version("torch"),
        "python": platform.python_version(),
        "route": route.value,
    }
    in_force = True
    for fix, (effect, modules) in _FIXES.items():
        reason = why_off
        if route is Route.PATCHES and not all(map(activation.tree_has, modules)):
            reason = "this DeepSpeed carries only part of the patch series; apply the rest"
        if route is Route.OVERLAY:
            reason = seams.left_out().get(fix)
        rows[fix] = f"off ({reason})" if reason else f"on ({effect})"
        in_force = in_force and not reason
    for name, value in rows.items():
        print(f"{name:<18} {value}")
    return 0 if in_force else 1


def _find_route() -> tuple[Route, str | None]:
    """The route that an unchanged training script would get, and the reason if that is stock."""
    try:
        if switched_off():
            return Route.STOCK, "switched off by DS_OVERLAY"
        with contextlib.suppress(ImportError):  # activate() words this failure
            import deepspeed  # noqa: F401
        hooked = bool(seams.installed())
        activation.activate()
    except (UnsupportedDeepSpeedError, ValueError) as error:
        return Route.STOCK, str(error)
    route = activation.current_route()
    if route is Route.OVERLAY and not hooked:
        return Route.STOCK, "Python didn't read deepspeed_overlay.pth; call deepspeed_overlay.enable() in the script"
    return route, None


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"
