"""Forecasts ZeRO-3 from the work in a trace, as if the host kept up and each weight were gathered just ahead.

In a forward or a backward, compute and the link then run side by side, and the busier one sets the time. The first
gather and the last reduction have no compute beside them. Nor has anything in the optimizer's update.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from .intervals import Array
from .passes import Pass, computing_rows
from .trace_events import Work
from .trace_reader import Facts, Trace


def elapsed_with_the_fix(trace: Trace, passes: Sequence[Pass], transfers: Array, gathers_saved: float = 0) -> float:
    link = np.where(trace.is_collective, transfers, 0) * np.where(trace.work == Work.GATHER, 1 - gathers_saved, 1)
    computes = computing_rows(trace) & ~trace.is_collective
    elapsed = 0.0
    for rows, is_pass in _phases(trace, passes):
        compute, sent = trace.busy(rows[computes[rows]]).length, rows[trace.is_collective[rows]]
        if is_pass and len(sent):
            first, last = sent[0], sent[-1]
            alone = link[first] * (trace.work[first] == Work.GATHER) + link[last] * (
                trace.work[last] == Work.REDUCTION
            )
            elapsed += max(compute + alone, link[sent].sum() + compute / len(sent))
        else:
            elapsed += compute + link[sent].sum()
    return float(elapsed)


def share_of_gathers_saved(facts: Facts, budget_bytes: float) -> float:
    """A kept weight that is frozen needs no gather, and is kept first. One that trains needs one in each step."""
    room = max(0, budget_bytes - facts.peak_bytes)
    frozen = min(room, facts.frozen_bytes)
    trained = min(room - frozen, facts.trained_bytes)
    return (frozen + trained * (1 - 1 / (2 * facts.accumulation))) / (facts.frozen_bytes + facts.trained_bytes)


def _phases(trace: Trace, passes: Sequence[Pass]) -> Iterator[tuple[Array, bool]]:
    """Their rows, and whether each is a forward or a backward."""
    done = 0
    for backward, following in zip(passes, [*(later.first for later in passes[1:]), len(trace.work)], strict=True):
        end = 1 + int(backward.reductions.max(initial=backward.last))
        yield np.arange(done, backward.first), True
        yield np.arange(backward.first, end), True
        done = end
        if backward.ends_step:  # the update lasts until the first gather after it
            updated = trace.updates_before[end:following] > trace.updates_before[backward.first]
            gathers = end + np.flatnonzero(updated & (trace.work[end:following] == Work.GATHER))
            done = int(gathers.min(initial=following))
            yield np.arange(end, done), False
    yield np.arange(done, len(trace.work)), True
