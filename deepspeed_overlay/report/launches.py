"""Matches the GPU's operations with what the host was doing as it launched them. Times are in microseconds."""

import numpy as np

from .intervals import Array, Intervals
from .timestamps import host_window
from .trace_events import Caller, Collector


class Host:
    """The host's side of a trace: its launches, its autograd nodes and its updates."""

    def __init__(self, collector: Collector) -> None:
        self._calls = {thread: np.frombuffer(calls).reshape(-1, 2) for thread, calls in collector.launches.items()}
        self._nodes = {key: np.frombuffer(nodes).reshape(-1, 2) for key, nodes in collector.nodes.items()}
        self._threads_missing_nodes: set[object] = set()
        self.updates = np.sort(collector.updates)

    def times_of(self, correlations: Array) -> Array:
        """When each was launched, or NaN."""
        times = np.full(len(correlations), np.nan)
        for calls in self._calls.values():
            times = np.fmax(times, _look_up(calls, correlations))
        return times

    def skip_strays(self, gpu_starts: Array, gpu_ends: Array) -> dict[str, int]:
        """Drops the events whose times can't be true, and counts them by kind."""
        moments = [*(calls[:, 1] for calls in self._calls.values()), *(nodes[:, 0] for nodes in self._nodes.values())]
        window = host_window(np.concatenate([*moments, self.updates]), gpu_starts, gpu_ends)
        before = self._counts()
        for thread, calls in self._calls.items():
            ids, times = calls.T
            out_of_turn = (times <= 0) & (ids > ids[times > 0].min(initial=np.inf))  # ids rise with time
            self._calls[thread] = calls[window.holds(times) & ~out_of_turn]
        for key, nodes in self._nodes.items():
            self._nodes[key] = nodes[window.holds(*nodes.T)]
            if len(self._nodes[key]) < len(nodes):
                self._threads_missing_nodes.add(key[0])
        self.updates = self.updates[window.holds(self.updates)]
        return {kind: before[kind] - count for kind, count in self._counts().items()}

    def launches_of(self, correlations: Array, starts: Array) -> tuple[Array, Array, Array]:
        """When each operation was launched, by what, and whether that was before the trace began."""
        launched, caller = starts.copy(), np.full(len(starts), Caller.OUTSIDE_BACKWARD, dtype=np.int8)
        timeless = np.isnan(starts)
        timed = np.flatnonzero(~timeless)[np.argsort(correlations[~timeless])]
        launched[timeless] = np.interp(correlations[timeless], correlations[timed], starts[timed])
        latest = launched.max()
        threads = np.full(len(starts), -1)
        for index, (thread, calls) in enumerate(self._calls.items()):
            times = _look_up(calls, correlations)
            here = ~np.isnan(times)
            launched[here], threads[here] = times[here], index
            for kind in (Caller.BACKWARD, Caller.GRADIENT_HOOK):  # reentrant checkpointing nests hooks inside a node
                begins, durations = self._nodes.get((thread, kind), np.empty((0, 2))).T
                caller[here & Intervals.union(begins, begins + durations).contains(launched)] = kind
        matched, early = threads >= 0, np.zeros(len(starts), dtype=bool)
        outside = matched & (caller == Caller.OUTSIDE_BACKWARD)
        forward_thread = np.bincount(threads[outside], minlength=1).argmax()
        for index, thread in enumerate(self._calls):
            if thread in self._threads_missing_nodes and index != forward_thread:  # or the hole would split a pass
                caller[outside & (threads == index)] = Caller.UNKNOWN
        if matched.any():  # those were queued ahead of all the others
            early = ~matched & (correlations < correlations[matched].min())
            launched[early] -= latest - launched[matched].min() + 1
            known = np.flatnonzero(matched)[np.argsort(correlations[matched])]
            lost = ~matched & ~early  # their launches were dropped, so each goes with the one before it
            before = known[np.searchsorted(correlations[known], correlations[lost], side="right") - 1]
            launched[lost], caller[lost] = launched[before], caller[before]
        return launched, caller, early

    def _counts(self) -> dict[str, int]:
        return {
            "runtime_call": sum(map(len, self._calls.values())),
            "backward_node": sum(map(len, self._nodes.values())),
            "annotation": len(self.updates),
        }


def _look_up(calls: Array, correlations: Array) -> Array:
    """The time of each one's call, or NaN."""
    ids, times = np.vstack([calls, [np.inf, np.nan]]).T
    order = np.argsort(ids)
    index = order[np.searchsorted(ids, correlations, sorter=order)]
    return np.where(ids[index] == correlations, times[index], np.nan)
