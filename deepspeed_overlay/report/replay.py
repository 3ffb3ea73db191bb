"""Replays the ranks, as if ZeRO-1/2 sent each gradient early and once, and never waited for it.

Each rank has a lane for compute and a lane for communication, and runs its operations in the order of launch. Kernels
keep their measured length, and compute the idle time that no collective explains. A collective ends one transfer
after its last rank has come. The optimizer's update waits for every reduction. The next micro-batch waits for
none, unless the recorder has said that it would.
"""

import statistics
from collections.abc import Generator, Mapping, Sequence

import numpy as np

from .arrivals import Meeting, transfers_of
from .intervals import Array
from .passes import Pass, computing_rows
from .reductions import Sending, sendings
from .trace_reader import Trace

_LAUNCH_GAP = 0.05  # kernels follow each other within this, unless something holds them up

_Run = Generator[tuple[int, float], float, float]  # yields a collective's row and start, and is sent its end


def replay(traces: Sequence[Trace], passes: Sequence[Sequence[Pass]], meetings: Sequence[Meeting]) -> float | None:
    """The mean of the ranks' elapsed times, or None if their collectives can't run in the recorded order."""
    meeting_at = {place: meeting for meeting in meetings for place in meeting.rows.items()}
    origins = _origins(traces, meetings)
    transfers = [transfers_of(index, trace, meetings) for index, trace in enumerate(traces)]
    sent = [sendings(*arguments) for arguments in zip(traces, passes, transfers, strict=True)]
    for own, changes in zip(transfers, sent, strict=True):
        own[list(changes)] = [sending.transfer for sending in changes.values()]
    runs = [_run(*arguments) for arguments in zip(traces, passes, sent, origins, strict=True)]
    arrivals: dict[int, float] = {}
    elapsed: list[float] = []
    blocked_at: dict[int, Meeting] = {}
    ready: list[tuple[int, float | None]] = [(index, None) for index in range(len(runs))]
    while ready:
        index, end = ready.pop()
        try:
            row, arrivals[index] = next(runs[index]) if end is None else runs[index].send(end)
        except StopIteration as stop:
            elapsed.append(stop.value - origins[index])
            continue
        if (meeting := meeting_at.get((index, row))) is None:  # its peers' traces are missing
            ready.append((index, arrivals[index] + float(transfers[index][row])))
            continue
        blocked_at[index] = meeting
        if all(blocked_at.get(member) is meeting for member in meeting.rows):
            end = max(arrivals[member] for member in meeting.rows) + float(transfers[index][row])
            ready += [(member, end) for member in meeting.rows]
    return statistics.fmean(elapsed) if len(elapsed) == len(runs) else None


def _origins(traces: Sequence[Trace], meetings: Sequence[Meeting]) -> list[float]:
    """When each trace begins on a common clock, going by the ends of collectives."""
    origins: dict[int, float] = {}
    for meeting in meetings:
        ends = {index: float(traces[index].end[row]) for index, row in meeting.rows.items()}
        end = next((origins[index] + ends[index] for index in ends if index in origins), max(ends.values()))
        origins = {index: end - ends[index] for index in ends} | origins
    return [origins.get(index, 0.0) for index in range(len(traces))]


def _run(trace: Trace, passes: Sequence[Pass], sent: Mapping[int, Sending], origin: float) -> _Run:
    freed = np.zeros(len(trace.work), dtype=bool)  # the reductions that compute no longer waits for
    joins = np.zeros(len(trace.work), dtype=bool)  # the rows from which it needs them all
    for backward in passes:
        freed[backward.reductions] = True
    in_line = computing_rows(trace) & ~freed
    stops = np.flatnonzero(np.append(in_line | trace.is_collective, True))
    for backward in passes:
        # The update also needs what follows the last reduction, such as a copy to the host.
        if backward.ends_step or (trace.facts and trace.facts.each_backward_waits):
            last = backward.reductions.max(initial=backward.last)
            joins[stops[np.searchsorted(stops, last, side="right")] - 1] = True
    lengths, idle, waited = _compute_lane(trace, in_line, freed)
    compute = communication = needed = filled = backward_end = origin
    firsts, lasts = {backward.first for backward in passes}, {backward.last for backward in passes}
    rows = zip(
        *(column.tolist() for column in (in_line, trace.is_collective, freed, joins, lengths, idle, waited)),
        strict=True,
    )
    for row, (is_in_line, is_collective, is_freed, is_join, length, pause, has_waited) in enumerate(rows):
        if is_in_line:
            start = max(compute, needed if has_waited else origin) + pause
            compute = (yield row, max(start, communication)) if is_collective else start + length
            filled = start if row in firsts else filled
            backward_end = compute if row in lasts else backward_end
        else:
            ready = compute
            if sending := sent.get(row):
                share = sending.share_of_the_rest
                empty, filled = filled, compute if share is None else filled + share * (backward_end - filled)
                ready = max(empty + sending.piece * (filled - empty), filled - (1 - sending.piece) * sending.transfer)
            start = max(ready, communication)
            communication = (yield row, start) if is_collective else start + length
            if is_collective and not is_freed:
                needed = communication
        if is_join:
            compute = max(compute, communication)
    return max(compute, communication)


def _compute_lane(trace: Trace, in_line: Array, freed: Array) -> tuple[Array, Array, Array]:
    """For each row: its length, the idle time before it, and whether it waited for a collective that it needs."""
    lengths, idle, waited = trace.end - trace.start, np.zeros(len(in_line)), np.zeros(len(in_line), dtype=bool)
    rows = np.flatnonzero(in_line)
    rows = rows[np.argsort(trace.start[rows], kind="stable")]
    reached = np.maximum.accumulate(np.append(0, trace.end[rows]))
    begins = np.maximum(trace.start[rows], reached[:-1])  # kernels that ran side by side count once
    lengths[rows] = reached[1:] - begins
    gaps = reached[:-1], begins
    idle[rows] = begins - reached[:-1] - trace.busy(~in_line).covered(*gaps)
    waited[rows] = trace.busy(~in_line & trace.is_collective & ~freed).covered(*gaps) > _LAUNCH_GAP
    return lengths, idle, waited
