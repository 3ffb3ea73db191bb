"""What makes up the peak of a snapshot, and how long gathered weights live."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .errors import HOW_TO_SNAPSHOT
from .intervals import Array
from .memory_kinds import GATHERED, KINDS, PENDING, kinds_of
from .snapshot_reader import Snapshot, read_snapshot


@dataclass(frozen=True)
class MemoryRun:
    """The memory of one run over time, by kind, and the figures that the report prints."""

    times: list[float] | None
    bytes_by_kind: dict[str, Array]  # at each moment
    summary: dict[str, Any]


def summarize_snapshots(paths: Sequence[Path]) -> MemoryRun:
    """Of several ranks, the one that peaks highest."""
    run = max((_summarize(read_snapshot(path)) for path in paths), key=lambda run: run.summary["peak_bytes"])
    if len(paths) > 1:
        run.summary["notes"].append(f"Of {len(paths)} snapshots, this one peaks highest.")
    return run


def _summarize(snapshot: Snapshot) -> MemoryRun:
    never = snapshot.moments
    changes = {kind: np.zeros(never + 1, dtype=np.int64) for kind in KINDS}
    lives = []
    for allocation, kind in zip(snapshot.allocations, kinds_of(snapshot.allocations), strict=True):
        reusable = never if allocation.reusable is None else allocation.reusable
        freed = reusable if allocation.freed is None else allocation.freed
        if reusable == freed + 1 and allocation.reusable and freed:  # the two events of one plain free
            freed = reusable
        for name, begin, end in ((kind, allocation.made, freed), (PENDING, freed, reusable)):
            changes[name][begin] += allocation.size
            changes[name][end] -= allocation.size
        if kind == GATHERED and snapshot.times and allocation.made and allocation.reusable:
            lives.append(snapshot.times[reusable] - snapshot.times[allocation.made])
    series = {kind: np.cumsum(change[:-1]) for kind, change in changes.items()}
    peak = int(np.sum(list(series.values()), axis=0).argmax())
    at_peak = {kind: int(values[peak]) for kind, values in series.items()}
    notes = []
    if not any(allocation.frames for allocation in snapshot.allocations):
        notes.append(f"The snapshot has no stacks, so weights and gradients count as the rest. {HOW_TO_SNAPSHOT}")
    summary = {
        "file": snapshot.path.name,
        "peak_bytes": sum(at_peak.values()),
        "bytes_at_peak": at_peak,
        "most_gathered_bytes": int(series[GATHERED].max()),
        "gathered_life_ms": {"median": float(np.median(lives)), "longest": max(lives)} if lives else None,
        "notes": notes,
    }
    return MemoryRun(snapshot.times, series, summary)
