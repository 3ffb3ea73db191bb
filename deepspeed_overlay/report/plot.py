"""Draws timelines and memory over time, a column for each run, on shared axes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .intervals import Intervals
from .memory_summary import MemoryRun
from .overlap import exposed_parts
from .passes import Pass
from .text import MEMORY_ROWS, memory_unit
from .trace_events import Work
from .trace_reader import Trace
from .trace_summary import TraceRun

_MOST_RANKS = 8
_PIXELS = 4000  # finer detail than this can't be seen
_TIME_COLORS = {
    "compute": ("compute", "#0072b2"),
    "hidden": ("collective under compute", "#009e73"),
    "backward_stalls": ("stall during backward", "#d55e00"),
    "final_flush": ("final flush", "#e69f00"),
    "other_exposed": ("other exposed", "#999999"),
}
_MEMORY_COLORS = {
    "rest": "#bbbbbb",
    "gradient_buffers": "#e69f00",
    "gathered_weights": "#0072b2",
    "freed_not_reusable": "#d55e00",
}


def draw(path: Path, timelines: Mapping[str, TraceRun], memories: Mapping[str, MemoryRun]) -> None:
    ranks = min(_MOST_RANKS, max((len(run.traces) for run in timelines.values()), default=0))
    heights = [1.6 + 0.7 * ranks] * bool(timelines) + [3.6] * bool(memories)
    figure = Figure(figsize=(12, sum(heights)), layout="constrained")
    panels = list(figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat)
    if timelines:
        _draw_timelines(panels[0], timelines)
    if memories:
        _draw_memories(panels[-1], memories)
    figure.savefig(path, dpi=130)


def _draw_timelines(panel: Any, runs: Mapping[str, TraceRun]) -> None:
    for axes, (name, run) in zip(
        panel.subplots(1, len(runs), sharex=True, squeeze=False)[0], runs.items(), strict=True
    ):
        labels: list[str] = []
        for rank, trace in list(run.traces.items())[:_MOST_RANKS]:
            for key, intervals in _timeline_parts(trace, run.passes[rank]).items():
                lane = len(labels) + (key != "compute")
                axes.broken_barh(
                    _bars(intervals, trace.span), (lane - 0.4, 0.8), color=_TIME_COLORS[key][1], linewidth=0
                )
            labels += [f"rank {rank} compute", "collectives"]
        unit = "micro-batch" if run.summary["micro_batches"] else "trace"
        axes.set(title=f"{name}: {run.summary['ms']['elapsed']:,.0f} ms per {unit}", xlabel="ms")
        axes.set(yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.5, -0.5))
    handles = [Patch(color=color, label=label) for label, color in _TIME_COLORS.values()]
    panel.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)


def _timeline_parts(trace: Trace, passes: list[Pass]) -> dict[str, Intervals]:
    compute = trace.busy(trace.work == Work.COMPUTE)
    return {
        "compute": compute,
        "hidden": trace.busy(trace.is_collective) & compute,
        **exposed_parts(trace, passes),
    }


def _bars(intervals: Intervals, span: float) -> list[tuple[float, float]]:
    """The pixels that are mostly covered."""
    edges = np.linspace(0, span, _PIXELS + 1)
    filled = intervals.covered(edges[:-1], edges[1:]) >= span / _PIXELS / 2
    bars = Intervals.union(edges[:-1][filled], edges[1:][filled])
    return list(zip(bars.starts, bars.ends - bars.starts, strict=True))


def _draw_memories(panel: Any, runs: Mapping[str, MemoryRun]) -> None:
    highest = max(run.summary["peak_bytes"] for run in runs.values())
    unit, scale = memory_unit(highest)
    for axes, (name, run) in zip(
        panel.subplots(1, len(runs), sharey=True, squeeze=False)[0], runs.items(), strict=True
    ):
        layers = np.array([run.bytes_by_kind[kind] for kind in _MEMORY_COLORS]) / scale
        totals = layers.sum(axis=0)
        shown = [
            part[totals[part].argmax()] for part in np.array_split(np.arange(len(totals)), min(_PIXELS, len(totals)))
        ]
        moments = np.array(run.times or range(len(totals)))
        axes.stackplot(
            moments[shown], layers[:, shown], colors=list(_MEMORY_COLORS.values()), step="post", linewidth=0
        )
        axes.set(
            title=f"{name}: peak {run.summary['peak_bytes'] / scale:.1f} {unit}", ylim=(0, 1.05 * highest / scale or 1)
        )
        axes.set(xlabel="ms on the host" if run.times else "allocator events", ylabel=unit)
        axes.margins(x=0)
    handles = [Patch(color=color, label=MEMORY_ROWS[kind]) for kind, color in _MEMORY_COLORS.items()]
    panel.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
