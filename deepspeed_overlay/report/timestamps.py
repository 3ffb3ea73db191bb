"""Tells which of a trace's times can be true. They are in microseconds, and NaN where the trace has no number."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .intervals import Array, Intervals

_LEAST_GAP = 0.25e6  # a shorter silence never sets events apart
_LONGEST_OPERATION = 3600e6  # a collective times out sooner
_SKEW = 1e3  # between the host's clock and the GPU's, beyond what other operations show
_FEW = 0.05  # of the distinct times


def number(value: Any) -> float:
    """NaN for what is no number, or too large to compute with."""
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return result if -1e30 < result < 1e30 else math.nan


@dataclass(frozen=True)
class Window:
    """The span of time in which a trace's events can have happened."""

    first: float
    last: float

    def holds(self, starts: Array, lengths: Array | float = 0.0) -> Array:
        return np.asarray((starts >= self.first) & (lengths >= 0) & (starts + lengths <= self.last))


def sound_operations(starts: Array, lengths: Array, streams: Array, launched: Array, profiler_end: float) -> Array:
    """Which of the GPU's operations to believe. One that is far from the rest needs its launch as a witness."""
    sound = ~np.isnan(starts) & (lengths >= 0) & (lengths < _LONGEST_OPERATION)
    lags = starts - launched
    skew = lags[(starts > 0) & (lags > -_LEAST_GAP)].min(initial=0)
    sound &= ~((starts <= 0) & (lags < skew - _SKEW))  # needed where the clock itself starts near 0
    if not sound.any():
        return sound
    gap, ends = _gap(starts[sound]), starts + lengths
    witnessed = (np.abs(lags) <= gap) & np.where(starts > 0, lags != 0, lags > 0)
    # Lengths can't be judged until the far starts are gone, and a false length may have reached one of those.
    sound[sound] = _in_company(starts[sound], ends[sound], witnessed[sound], gap)
    sound[sound] = ~_overruns(starts[sound], ends[sound], streams[sound], profiler_end, gap)
    sound[sound] = _in_company(starts[sound], ends[sound], witnessed[sound], gap)
    return sound


def host_window(moments: Array, gpu_starts: Array, gpu_ends: Array) -> Window:
    """When the host's events can have happened, given their starts and the GPU's sound operations."""
    moments = moments[~np.isnan(moments)]
    gap = _gap(gpu_starts)
    usual = moments[_in_company(moments, moments, np.zeros(len(moments), dtype=bool), gap)]
    return Window(usual.min(initial=gpu_starts.min()) - gap, usual.max(initial=gpu_ends.max()) + gap)


def _gap(starts: Array) -> float:
    """About the length of the trace, however wild a minority of the times are."""
    distinct = np.unique(starts)
    distances = np.sort(np.abs(distinct - distinct[len(distinct) // 2]))
    return max(_LEAST_GAP, 4 * float(distances[(len(distances) - 1) // 2]))


def _in_company(starts: Array, ends: Array, witnessed: Array, gap: float) -> Array:
    """Silences longer than ``gap`` part the events into groups. A small one counts only if it has a witness."""
    if not len(starts):
        return witnessed
    edges = Intervals.union(starts, ends + gap).starts[1:]
    groups = np.searchsorted(edges, starts, side="right")
    sizes = np.bincount(np.searchsorted(edges, np.unique(starts), side="right"))
    believed = (sizes > max(1, _FEW * sizes.sum())) | (sizes == sizes.max())
    believed[groups[witnessed]] = True
    return np.asarray(believed[groups])


def _overruns(starts: Array, ends: Array, streams: Array, profiler_end: float, gap: float) -> Array:
    """Which end long after all have started, although their stream went on or the profiler had stopped."""
    last_starts = np.full(streams.max() + 1, -np.inf)
    np.maximum.at(last_starts, streams, starts)
    outlives_profiler = (ends > profiler_end + gap) & (profiler_end >= starts.max())
    return np.asarray((ends > starts.max() + gap) & ((starts < last_starts[streams]) | outlives_profiler))
