"""Puts together all that the report says about one run's traces."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..fixes.common.settings import Share
from .arrivals import blame, find_meetings, waiting_of
from .forecast import USUAL_BUDGET, NoForecast, forecast
from .overlap import overlap_table
from .passes import Pass, find_passes
from .trace_reader import Trace, read_trace

_ALWAYS = 0.8  # of the waiting
_NOTABLE_WAITING = 0.02  # of the elapsed time


@dataclass(frozen=True)
class TraceRun:
    """The traces of one run, their backward passes, and the figures that the report prints."""

    traces: dict[int, Trace]  # by rank
    passes: dict[int, list[Pass]]
    summary: dict[str, Any]


def summarize_traces(paths: Sequence[Path], budget: int | Share = USUAL_BUDGET) -> TraceRun:
    notes: list[str] = []
    by_rank = _one_for_each_rank([read_trace(path) for path in paths], notes)
    traces = list(by_rank.values())
    passes = [find_passes(trace) for trace in traces]
    micro_batches = max(map(len, passes))
    meetings = find_meetings(traces)
    tables = [overlap_table(trace, own) for trace, own in zip(traces, passes, strict=True)]
    for index, table in enumerate(tables if meetings else ()):
        waiting = waiting_of(index, traces[index], meetings)
        table |= {"transfer": table["collective"] - waiting, "waiting": waiting}
    tables = [{name: value / (micro_batches or 1) for name, value in table.items()} for table in tables]
    mean = {name: statistics.fmean(table[name] for table in tables) for name in tables[0]}
    summary: dict[str, Any] = {
        "micro_batches": micro_batches,
        "ms": mean,
        "ms_by_rank": dict(zip(by_rank, tables, strict=True)),
        "late_rank": None,
        "forecast": None,
        "skipped": {rank: trace.skipped for rank, trace in by_rank.items() if trace.skipped},
        "notes": notes,
    }
    notes += [_what_was_skipped(trace) for trace in traces if trace.skipped]
    caused = blame(len(traces), [meeting for meeting in meetings if micro_batches < 2 or not meeting.is_first])
    if sum(caused) > _NOTABLE_WAITING * sum(trace.span for trace in traces):
        share, rank = max(zip((part / sum(caused) for part in caused), by_rank, strict=True))
        summary["late_rank"] = {"rank": rank, "share_of_waiting": share, "always": share >= _ALWAYS}
        if micro_batches < 2:
            notes.append("In one micro-batch, a slow rank looks the same as one that started late. Record more.")
    try:
        summary["forecast"] = forecast(traces, passes, meetings, mean["elapsed"] * micro_batches, budget)
    except NoForecast as reason:
        notes.append(str(reason))
    if (traces[0].world_size or 0) > len(traces):
        notes.append(
            f"This is {len(traces)} of {traces[0].world_size} ranks, so waiting for the others counts as transfer."
            + " If one of them is always the slowest, the forecast is too hopeful." * bool(summary["forecast"])
        )
    return TraceRun(by_rank, dict(zip(by_rank, passes, strict=True)), summary)


def _what_was_skipped(trace: Trace) -> str:
    counts = ", ".join(f"{kind.replace('_', ' ')} ({count:,})" for kind, count in trace.skipped.items())
    return f"{trace.path.name}: skipped events whose times are missing, impossible or far from the rest: {counts}."


def _one_for_each_rank(traces: list[Trace], notes: list[str]) -> dict[int, Trace]:
    if any(trace.rank is None for trace in traces):
        return dict(enumerate(traces))
    newest = {trace.rank: trace.began for trace in sorted(traces, key=lambda trace: trace.began)}
    moment = min(newest.values())  # of the last cycle that every rank has written
    chosen = {trace.rank or 0: trace for trace in sorted(traces, key=lambda trace: -abs(trace.began - moment))}
    if len(chosen) < len(traces):
        notes.append(
            f"Some ranks have several traces. These are used: {', '.join(t.path.name for t in chosen.values())}."
        )
    return dict(sorted(chosen.items()))
