"""Finds the backward passes in a trace."""

from dataclasses import dataclass

import numpy as np

from .intervals import Array
from .trace_events import Caller, Work
from .trace_reader import Trace

_FRAGMENT = 0.2  # a shorter run is a backward inside a forward, as in a tiled loss


@dataclass(frozen=True)
class Pass:
    """One backward pass in a trace."""

    first: int  # the rows of its first and last kernels
    last: int
    reductions: Array  # the rows of those that it launched, or that followed it before an update or another pass
    ends_step: bool  # whether the trace has an update after it


def computing_rows(trace: Trace) -> Array:
    """Which rows are on a stream that runs the model, and not on one that only serves the collectives."""
    computes = trace.work == Work.COMPUTE
    main = np.bincount(trace.stream, weights=(trace.end - trace.start) * computes).argmax()
    others = set(trace.stream[computes & (trace.caller == Caller.BACKWARD)]) - set(trace.stream[trace.is_collective])
    return np.isin(trace.stream, [main, *others])


def find_passes(trace: Trace) -> list[Pass]:
    """A pass is a run of kernels that autograd launched, with no kernel from outside it in between."""
    telling = np.isin(trace.caller, [Caller.BACKWARD, Caller.OUTSIDE_BACKWARD])
    rows = np.flatnonzero(computing_rows(trace) & (trace.work == Work.COMPUTE) & telling)
    edges = np.diff(np.concatenate([[0], trace.caller[rows] == Caller.BACKWARD, [0]]).astype(int))
    firsts, lasts = rows[edges[:-1] == 1].tolist(), rows[edges[1:] == -1].tolist()
    longest = max((last - first for first, last in zip(firsts, lasts, strict=True)), default=0)
    whole = [(first, last) for first, last in zip(firsts, lasts, strict=True) if last - first >= longest * _FRAGMENT]
    firsts, lasts = [first for first, _ in whole], [last for _, last in whole]
    passes = []
    for first, last, following in zip(firsts, lasts, [*firsts[1:], len(trace.work)], strict=False):
        same_step = trace.updates_before[first:following] == trace.updates_before[first]
        reductions = first + np.flatnonzero(same_step & (trace.work[first:following] == Work.REDUCTION))
        passes.append(Pass(first, last, reductions, not same_step.all()))
    return passes
