"""Chooses the forecast that a run's traces allow."""

from collections.abc import Sequence
from typing import Any

from ..fixes.common.settings import Share
from .arrivals import Meeting, transfers_of
from .budget_forecast import Model, has_a_use, saved_by_a_budget, without_gathers
from .passes import Pass
from .replay import replay
from .trace_events import Caller, Work
from .trace_reader import Trace
from .zero3_forecast import elapsed_with_the_fix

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
    known = [trace.facts for trace in traces if trace.facts and has_a_use(trace.facts)]
    communicates = any(trace.is_collective.any() for trace in traces)
    if not (communicates or known):
        raise NoForecast("No NCCL kernel ran, so there is nothing to overlap.")
    if not all(passes):
        raise NoForecast(
            "No backward pass was found, so stalls can't be told apart. Record ProfilerActivity.CPU as well."
        )
    if communicates and len(traces) > 1 and not meetings:
        raise NoForecast(
            "The ranks can't be compared: their traces hold different collectives. Record the same steps on each."
        )

    def zero3(gathers_saved: float, recomputation_saved: float) -> float:
        return max(
            elapsed_with_the_fix(
                trace, passes[index], transfers_of(index, trace, meetings), gathers_saved, recomputation_saved
            )
            for index, trace in enumerate(traces)
        )

    has_fixes = any(trace.has_fixes for trace in traces)
    reachable: float | None = None  # with the fixes, where the trace tells
    if communicates and any(map(_is_zero3, traces)):
        if has_fixes and not known:
            raise NoForecast(
                "No forecast: this run has the ZeRO-3 fix already. For a budget's, use DS_OVERLAY_RECORD."
            )
        model: Model = zero3
        reachable = measured if has_fixes else min(zero3(0, 0), measured)
    else:
        if has_fixes and not known:
            raise NoForecast("No forecast: this run has the ZeRO-1/2 fix already.")
        if communicates and not has_fixes:
            if (elapsed := replay(traces, passes, meetings)) is None:
                raise NoForecast("No forecast: the ranks launched their collectives in different orders.")
            reachable = min(elapsed, measured)
        model = without_gathers(traces, reachable or measured)
    whole_steps = passes[0][-1].ends_step
    count = sum(backward.ends_step for backward in passes[0]) if whole_steps else max(map(len, passes))
    result: dict[str, Any] = {"per": "step" if whole_steps else "micro-batch", "ms": measured / count}
    result["reachable_ms"] = reachable and reachable / count
    if known:
        fullest = max(known, key=lambda facts: facts.peak_bytes)
        nbytes = int(budget.fraction * fullest.device_bytes) if isinstance(budget, Share) else budget
        start = max(reachable or measured, model(0, 0))
        kept = min(start - saved_by_a_budget(traces, fullest, nbytes, model), reachable or measured)
        result["with_budget"] = {"bytes": nbytes, "ms": kept / count}
    return result


def _is_zero3(trace: Trace) -> bool:
    """ZeRO-1/2 gathers only after an update, and never scatters."""
    if trace.facts:
        return trace.facts.stage == 3
    gathers = (trace.work == Work.GATHER) & (trace.caller != Caller.OUTSIDE_BACKWARD)
    return bool(gathers.any()) or any("scatter" in what.lower() for _, what in trace.collectives.values())
