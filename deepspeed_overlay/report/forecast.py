"""Chooses the forecast that a run's traces allow."""

from collections.abc import Sequence
from typing import Any

from ..fixes.common.settings import Share
from .arrivals import Meeting, transfers_of
from .passes import Pass
from .replay import replay
from .trace_events import Caller, Work
from .trace_reader import Trace
from .zero3_forecast import elapsed_with_the_fix, share_of_gathers_saved

USUAL_BUDGET = Share(0.85)


class NoForecast(Exception):
    """The message says why."""


def forecast(
    traces: Sequence[Trace],
    passes: Sequence[Sequence[Pass]],
    meetings: Sequence[Meeting],
    measured: float,
    budget: int | Share,
) -> dict[str, Any]:
    """``measured`` is the mean of the ranks' elapsed times."""
    if not any(trace.is_collective.any() for trace in traces):
        raise NoForecast("No NCCL kernel ran, so there is nothing to overlap.")
    if not all(passes):
        raise NoForecast(
            "No backward pass was found, so stalls can't be told apart. Record ProfilerActivity.CPU as well."
        )
    if len(traces) > 1 and not meetings:
        raise NoForecast(
            "The ranks can't be compared: their traces hold different collectives. Record the same steps on each."
        )
    whole_steps = passes[0][-1].ends_step
    count = sum(backward.ends_step for backward in passes[0]) if whole_steps else max(map(len, passes))
    has_fixes = any(trace.has_fixes for trace in traces)
    result: dict[str, Any] = {"per": "step" if whole_steps else "micro-batch", "ms": measured / count}
    if not any(map(_is_zero3, traces)):
        if has_fixes:
            raise NoForecast("No forecast: this run has the ZeRO-1/2 fix already.")
        if (elapsed := replay(traces, passes, meetings)) is None:
            raise NoForecast("No forecast: the ranks launched their collectives in different orders.")
        return result | {"reachable_ms": min(elapsed, measured) / count}

    def slowest(gathers_saved: float) -> float:
        return max(
            elapsed_with_the_fix(trace, passes[index], transfers_of(index, trace, meetings), gathers_saved)
            for index, trace in enumerate(traces)
        )

    lean = slowest(0)
    reachable = measured if has_fixes else min(lean, measured)
    result["reachable_ms"] = reachable / count
    if known := [trace.facts for trace in traces if trace.facts]:
        fullest = max(known, key=lambda facts: facts.peak_bytes)
        nbytes = int(budget.fraction * fullest.device_bytes) if isinstance(budget, Share) else budget
        kept = slowest(share_of_gathers_saved(fullest, nbytes)) + max(0, reachable - lean)
        result["with_budget"] = {"bytes": nbytes, "ms": min(kept, reachable) / count}
    elif has_fixes:
        raise NoForecast("No forecast: this run has the ZeRO-3 fix already. For a budget's, use DS_OVERLAY_RECORD.")
    return result


def _is_zero3(trace: Trace) -> bool:
    """ZeRO-1/2 gathers only after an update, and never scatters."""
    if trace.facts:
        return trace.facts.stage == 3
    gathers = (trace.work == Work.GATHER) & (trace.caller != Caller.OUTSIDE_BACKWARD)
    return bool(gathers.any()) or any("scatter" in what.lower() for _, what in trace.collectives.values())
