"""Runs ``ds_overlay status``."""

import contextlib
import sys
from pathlib import Path

from .. import UnsupportedDeepSpeedError, activation, seams
from ..activation import Route
from ..compare import CompareError
from ..fixes.common.settings import switched_off
from ..versions import versions

# Fix -> (what it does, the module that its patch adds)
_FIXES = {
    "reduce_ring": ("ZeRO-1/2: half the bytes, and backward doesn't wait for them", "zero12.setup"),
    "event_release": ("ZeRO-3: bounded prefetch, memory released at events", "zero3.setup"),
    "offload_update": ("DeepSpeedCPUAdam's update in one pass, with the device's help", "offload.setup"),
    "free_on_delete": ("a deleted engine gives its memory back", "lifetime.ownership"),
}


def status(config: Path | None = None, ranks: int | None = None) -> int:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed logs to stdout
            rows, in_force = _rows(config, ranks)
    except CompareError as error:
        print(f"ds_overlay status: {error}", file=sys.stderr)
        return 2
    for name, value in rows.items():
        print(f"{name:<22} {value}")
    return 0 if in_force else 1


def _rows(config: Path | None, ranks: int | None) -> tuple[dict[str, str], bool]:
    """And whether all fixes are in force, or with a ``config`` that of its stage."""
    from ..compare.config_file import read_launch
    from .budget import check_settings, describe_budget

    if config is None and ranks is not None:
        raise CompareError("--ranks needs --config, since what the ranks get depends on the config")
    launch = None if config is None else read_launch(config)  # before the seconds that DeepSpeed's import takes
    settings = None if launch is None else launch.config
    check_settings(settings or {})
    route, why_off = _find_route()
    rows = {**versions(), "route": route.value}
    reasons = {fix: why_off or _why_absent(fix, route) for fix in _FIXES}
    effects = {fix: effect for fix, (effect, _) in _FIXES.items()}
    needed: list[str] = list(_FIXES)
    why_no_budget = "the fixes are off" if why_off else None
    if launch is not None and route is not Route.STOCK:
        from .config_check import CAVEAT, ConfigCheck

        check = ConfigCheck(launch._replace(ranks=ranks or launch.ranks))
        rows["config"] = f"{config} (ZeRO-{check.stage}). {CAVEAT}"
        rows["ranks"] = _ranks_row(ranks, launch.ranks)
        needed = [check.fix_of_the_stage]
        why_no_budget = f"{needed[0]} is off" if reasons[needed[0]] else check.why_no_budget()
        reasons = {fix: reason or check.why_off(fix) for fix, reason in reasons.items()}
        effects["reduce_ring"] = check.lesser_effect_of_the_ring() or effects["reduce_ring"]
    rows |= {fix: f"off ({reason})" if reason else f"on ({effects[fix]})" for fix, reason in reasons.items()}
    rows["memory_budget"] = describe_budget(settings, why_no_budget)
    if route is Route.OVERLAY:
        rows |= _repair_rows()
    return rows, not any(reasons[fix] for fix in needed)


def _ranks_row(asked: int | None, stated: int | None) -> str:
    if asked or stated:
        return f"{asked or stated}, from {'--ranks' if asked else 'num_processes in the config'}"
    return "not given, so this is for a job with several. A job with one gets less: pass --ranks 1."


def _repair_rows() -> dict[str, str]:
    """One for each fault that this release has."""
    from ..compat.repairs import REPAIRS

    rows = {}
    for name, repair in REPAIRS.items():
        if name in seams.installed():
            rows[name] = f"{'stopped by an error' if repair.stops_the_job else 'repaired'}: {repair.fault}"
        elif reason := seams.left_out().get(name):
            rows[name] = f"not repaired ({reason}): {repair.fault}"
    return rows


def _why_absent(fix: str, route: Route) -> str | None:
    if route is Route.PATCHES and not activation.tree_has(_FIXES[fix][1]):
        return "this DeepSpeed carries only part of the patch series, or an earlier series; apply all of this one"
    return seams.left_out().get(fix)


def _find_route() -> tuple[Route, str | None]:
    """The route that an unchanged training script would get, and the reason if that is stock."""
    try:
        if switched_off():
            return Route.STOCK, "switched off by DS_OVERLAY"
    except ValueError as error:  # no job would start, on any route
        raise CompareError(str(error)) from error
    try:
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
