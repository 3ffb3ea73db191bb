"""Forecasts ZeRO-3 from the work in a trace, as if each weight were gathered just ahead.

In a forward or a backward, compute, the link and the host then run side by side, and the busiest sets the time. The
first gather and the last reduction have no compute beside them. The optimizer's update keeps its time.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto

import numpy as np

from .intervals import Array
from .passes import Pass, computing_rows
from .trace_events import Work
from .trace_reader import Facts, Trace

# Of stock's host time under the profiler, what the fix takes with none. The fix takes about a third of stock's time
# (scripts/bench/host.py), and the profiler adds 14 to 31% to stock's.
_HOST_SHARE = 0.25


class _Phase(Enum):
    """The part of a step that an operation belongs to."""

    FORWARD = auto()
    BACKWARD = auto()
    UPDATE = auto()


def elapsed_with_the_fix(
    trace: Trace, passes: Sequence[Pass], transfers: Array, gathers_saved: float = 0, recomputation_saved: float = 0
) -> float:
    """The last two are shares."""
    link, gathers = np.where(trace.is_collective, transfers, 0), trace.work == Work.GATHER
    # Kernels on the side streams take the device from the model's.
    computes = (computing_rows(trace) & ~trace.is_collective) | (trace.work == Work.COMPUTE)
    phases = [(rows, phase) for rows, phase in _phases(trace, passes) if len(rows)]
    # Stock may gather a weight again to recompute with it. With the fix, backward gathers no more than forward.
    most_gathered = max((link[rows[gathers[rows]]].sum() for rows, p in phases if p is _Phase.FORWARD), default=0)
    elapsed = 0.0
    for rows, phase in phases:
        working, sent = trace.busy(rows[computes[rows]]), rows[trace.is_collective[rows]]
        # Where the device stands idle the host is the limit. Elsewhere it takes no longer than this.
        host = trace.end[rows].max() - trace.start[rows].min() - (trace.busy(sent) - working).length
        if phase is _Phase.UPDATE:
            elapsed += host + link[sent].sum()
            continue
        gathered = link[sent[gathers[sent]]].sum()
        share = (1 - gathers_saved) * (most_gathered / gathered if gathered > most_gathered > 0 else 1)
        times = link[sent] * np.where(gathers[sent], share, 1)
        spared = recomputation_saved * trace.busy(rows[(computes & trace.is_recomputation)[rows]]).length
        device = _side_by_side(working.length - spared, times, trace.work[sent])
        elapsed += max(device, 0 if trace.has_fixes else _HOST_SHARE * host)
    return float(elapsed)


def _side_by_side(compute: float, transfers: Array, work: Array) -> float:
    if not len(transfers):
        return compute
    alone = transfers[0] * (work[0] == Work.GATHER) + transfers[-1] * (work[-1] == Work.REDUCTION)
    return float(max(compute + alone, transfers.sum() + compute / len(transfers)))


def share_of_gathers_saved(facts: Facts, room: float) -> float:
    """A kept weight that is frozen needs no gather, and is kept first. One that trains needs one in each step."""
    frozen = min(room, facts.frozen_bytes)
    trained = min(room - frozen, facts.trained_bytes)
    return (frozen + trained * (1 - 1 / (2 * facts.accumulation))) / (facts.frozen_bytes + facts.trained_bytes)


def _phases(trace: Trace, passes: Sequence[Pass]) -> Iterator[tuple[Array, _Phase]]:
    """With their rows."""
    done = 0
    for backward, following in zip(passes, [*(later.first for later in passes[1:]), len(trace.work)], strict=True):
        end = 1 + int(backward.reductions.max(initial=backward.last))
        yield np.arange(done, backward.first), _Phase.FORWARD
        yield np.arange(backward.first, end), _Phase.BACKWARD
        done = end
        if backward.ends_step:  # the update lasts until the first gather after it
            updated = trace.updates_before[end:following] > trace.updates_before[backward.first]
            gathers = end + np.flatnonzero(updated & (trace.work[end:following] == Work.GATHER))
            done = int(gathers.min(initial=following))
            yield np.arange(end, done), _Phase.UPDATE
    yield np.arange(done, len(trace.work)), _Phase.FORWARD
