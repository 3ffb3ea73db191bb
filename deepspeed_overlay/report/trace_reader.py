"""Streams one rank's ``torch.profiler`` trace into a few arrays. Times are in milliseconds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import ijson
import numpy as np

from ..fixes.common.settings import BLOCK
from .errors import HOW_TO_TRACE, ReportError
from .files import Kind, damaged, head_of, opened
from .intervals import Array, Intervals
from .json_outline import DEEPEST, Outline, TooDeep
from .json_repair import Repaired
from .launches import Host
from .timestamps import number, sound_operations
from .trace_events import Collector, Message, Work

_RANK, _WORLD_SIZE, _BASE_TIME = "distributedInfo.rank", "distributedInfo.world_size", "baseTimeNanoseconds"


class Facts(NamedTuple):
    """What DS_OVERLAY_RECORD adds to a trace."""

    stage: int
    accumulation: int
    trained_bytes: int
    frozen_bytes: int
    peak_bytes: int
    device_bytes: int
    each_backward_waits: int = 0  # for its ZeRO-1/2 reductions, even with the fix
    recomputed_bytes: int = 0  # of the activations that checkpointing recomputes in a micro-batch
    offloaded_state_bytes: int = 0  # that a budget could keep on the device


@dataclass(frozen=True)
class Trace:
    """Each array has a row for every operation of the GPU, in the order of launch."""

    path: Path
    rank: int | None
    world_size: int | None
    has_fixes: bool
    began: float  # by the wall clock
    start: Array
    end: Array
    stream: Array
    work: Array
    caller: Array
    updates_before: Array  # how many optimizer updates had begun at its launch
    is_recomputation: Array
    update_ms: float  # that the host has spent in the optimizer's own step
    # For pairing with other ranks: row -> its group and what it does. A skipped one has a negative number for a row.
    collectives: dict[int, tuple[str, str]]
    skipped: dict[str, int]  # how many events of each kind had unusable times
    messages: dict[int, Message] = field(default_factory=dict)  # by row
    facts: Facts | None = None

    @property
    def is_collective(self) -> Array:
        return np.asarray(self.work >= Work.REDUCTION)

    @property
    def span(self) -> float:
        return float(self.end.max() - self.start.min())

    def busy(self, rows: Any) -> Intervals:
        return Intervals.union(self.start[rows], self.end[rows])


def read_trace(path: Path) -> Trace:
    collector = Collector()
    prefix = "item" if head_of(path).startswith(b"[") else "traceEvents.item"
    with opened(path, Kind.TRACE) as reader:
        outline = Outline(Repaired(reader), (_RANK, _WORLD_SIZE, _BASE_TIME, BLOCK))
        try:
            for event in ijson.items(outline, prefix, buf_size=2**18):
                collector.add(event)
        except TooDeep as error:
            message = f"{path} nests more than {DEEPEST} levels deep, which no trace does."
            raise ReportError(f"{message} {HOW_TO_TRACE}") from error
        except (ijson.JSONError, UnicodeError) as error:
            raise damaged(path, Kind.TRACE, error) from error
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise ReportError(f"{path} is JSON, but not from torch.profiler. {HOW_TO_TRACE}") from error
    if not collector.events:
        raise ReportError(f"{path} is JSON, but holds no trace events. {HOW_TO_TRACE}")
    return _assemble(path, collector, outline)


def _assemble(path: Path, collector: Collector, outline: Outline) -> Trace:
    starts, lengths, devices, streams, correlations, work = np.frombuffer(collector.operations).reshape(-1, 6).T
    facts = _facts(outline.value(BLOCK))
    if facts and not lengths.any():
        raise ReportError(
            f"{path} has no GPU activity, which is what the report reads. If the job ran on a CPU, open it in a trace "
            "viewer such as Perfetto."
        )
    if not lengths.any():
        raise ReportError(f"{path} has no GPU activity; include ProfilerActivity.CUDA. {HOW_TO_TRACE}")
    host = Host(collector)
    sound = sound_operations(starts, lengths, streams.astype(int), host.times_of(correlations), collector.profiler_end)
    if not lengths[sound].any():
        raise ReportError(f"{path} has no GPU activity with usable times. {HOW_TO_TRACE}")
    skipped = {
        "kernel": int(np.sum(work[~sound] == Work.COMPUTE)),
        "collective": int(np.sum(work[~sound] >= Work.REDUCTION)),
        "copy": int(np.sum(work[~sound] == Work.COPY)),
        **host.skip_strays(starts[sound], starts[sound] + lengths[sound]),
    }
    device = np.bincount(devices[sound].astype(int), weights=lengths[sound]).argmax()  # a rank may touch another too
    rows = np.flatnonzero((devices == device) & (sound | (correlations >= 0)))
    launched, caller, early = host.launches_of(correlations[rows], np.where(sound, starts, np.nan)[rows])
    order = np.lexsort((correlations[rows], launched))
    rows, shared = rows[order], ~early[order]  # another rank's trace may lack the early ones
    kept = sound[rows]
    own, order, numbers = rows[kept], order[kept], np.where(kept, kept.cumsum() - 1, -(~kept).cumsum())
    origin = starts[own].min()
    start = (starts[own] - origin) / 1000
    labels = np.frombuffer(collector.recomputations).reshape(-1, 2)
    begins, durations = labels[np.isfinite(labels).all(axis=1)].T
    return Trace(
        path,
        rank=_whole_number(outline.value(_RANK)),
        world_size=_whole_number(outline.value(_WORLD_SIZE)),
        has_fixes=collector.has_fixes,
        began=(_whole_number(outline.value(_BASE_TIME)) or 0) / 1e6 + origin / 1000,
        start=start,
        end=start + lengths[own] / 1000,
        stream=streams[own].astype(int),
        work=work[own].astype(np.int8),
        caller=caller[order],
        updates_before=np.searchsorted(host.updates, launched[order]),
        is_recomputation=Intervals.union(begins, begins + durations).contains(launched[order]),
        update_ms=sum(length for length in collector.update_lengths if length > 0) / 1000,
        collectives={
            row: collector.collectives[old]
            for row, old in zip(numbers[shared].tolist(), rows[shared].tolist(), strict=True)
            if old in collector.collectives
        },
        skipped={kind: count for kind, count in skipped.items() if count},
        messages={row: collector.messages[old] for row, old in enumerate(own.tolist()) if old in collector.messages},
        facts=facts,
    )


def _facts(found: Any) -> Facts | None:
    given = Facts._field_defaults | (found if isinstance(found, dict) else {})
    numbers = [_whole_number(given.get(name)) for name in Facts._fields]
    facts = Facts(*(number or 0 for number in numbers))
    return facts if None not in numbers and facts.accumulation and facts.trained_bytes + facts.frozen_bytes else None


def _whole_number(value: Any) -> int | None:
    return int(number(value)) if number(value) >= 0 else None
