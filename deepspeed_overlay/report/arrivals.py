"""Pairs the ranks' collectives, to tell transfer from waiting.

A collective ends on all its ranks at about the same moment. So the rank that spent least time in it came last, and
that time is the transfer. This needs no common clock.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from .intervals import Array, Intervals
from .trace_reader import Trace


@dataclass(frozen=True)
class Meeting:
    """One collective, as the traces of all ranks show it."""

    rows: dict[int, int]  # by the index of the trace
    transfer: float
    last_to_come: int
    waiting: float  # summed over the other ranks
    is_first: bool  # of its group, so that it also waits for the ranks' profilers to start


def find_meetings(traces: Sequence[Trace]) -> list[Meeting]:
    """Empty if the traces don't hold the same collectives."""
    return _pair(traces, with_skipped=True) or _pair(traces, with_skipped=False)


def _pair(traces: Sequence[Trace], with_skipped: bool) -> list[Meeting]:
    """A skipped collective holds its place in the order, unless it was a stray record that the other ranks lack."""
    groups: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, trace in enumerate(traces):
        for row, (group, _) in trace.collectives.items():
            if with_skipped or row >= 0:
                groups[group][index].append(row)
    meetings = []
    for members in groups.values():
        if len({tuple(traces[index].collectives[row][1] for row in rows) for index, rows in members.items()}) > 1:
            return []
        for number, rows in enumerate(zip(*members.values(), strict=True) if len(members) > 1 else ()):
            if min(rows) < 0:
                continue
            places = dict(zip(members, rows, strict=True))
            times = {index: float(traces[index].end[row] - traces[index].start[row]) for index, row in places.items()}
            last = min(times, key=times.__getitem__)
            waiting = sum(times.values()) - len(times) * times[last]
            meetings.append(Meeting(places, times[last], last, waiting, number == 0))
    return meetings


def transfers_of(index: int, trace: Trace, meetings: Sequence[Meeting]) -> Array:
    """Each row's length, less its wait for other ranks."""
    lengths = trace.end - trace.start
    for meeting in meetings:
        if (row := meeting.rows.get(index)) is not None:
            lengths[row] = meeting.transfer
    return lengths


def waiting_of(index: int, trace: Trace, meetings: Sequence[Meeting]) -> float:
    """The time in which this rank was inside collectives and none of them was transferring."""
    transfers = trace.end - transfers_of(index, trace, meetings)
    rows = trace.is_collective
    return max(0.0, trace.busy(rows).length - Intervals.union(transfers[rows], trace.end[rows]).length)


def blame(count: int, meetings: Sequence[Meeting]) -> list[float]:
    """For each trace, how long the others waited for it in all."""
    caused = [0.0] * count
    for meeting in meetings:
        caused[meeting.last_to_come] += meeting.waiting
    return caused
