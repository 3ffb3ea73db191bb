"""Turns a memory snapshot into the life of each allocation, without running code from the file."""

import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from .errors import HOW_TO_SNAPSHOT, ReportError
from .files import Kind, damaged, opened


@dataclass
class Allocation:
    """Its moments count the history's events, from 1. It was there before if ``made`` is 0, and None is never."""

    size: int
    frames: list[dict[str, Any]]  # innermost first
    made: int = 0
    freed: int | None = None
    reusable: int | None = None


@dataclass(frozen=True)
class Snapshot:
    """The allocations of one memory snapshot."""

    path: Path
    allocations: list[Allocation]
    times: list[float] | None  # in milliseconds, for each moment
    moments: int


class _PlainData(pickle.Unpickler):
    """An unpickler that builds only plain data."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ImportError(f"{module}.{name}")


def read_snapshot(path: Path) -> Snapshot:
    with opened(path, Kind.SNAPSHOT) as reader:
        data = b"".join(iter(lambda: reader.read(2**22), b""))
    try:
        snapshot = _PlainData(io.BytesIO(data)).load()
    except ImportError as error:
        message = f"{path} is a pickle that refers to code ({error}), which no snapshot does. Nothing of it was run."
        raise ReportError(f"{message} {HOW_TO_SNAPSHOT}") from error
    except Exception as error:  # pickle documents no narrower set
        raise damaged(path, Kind.SNAPSHOT, error) from error
    try:
        return _replay_history(path, snapshot)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ReportError(f"{path} is a pickle, but not a memory snapshot. {HOW_TO_SNAPSHOT}") from error


def _replay_history(path: Path, snapshot: Any) -> Snapshot:
    segments = snapshot["segments"]
    histories = [
        [event for event in events if event["action"] in ("alloc", "free_requested", "free_completed")]
        for events in snapshot.get("device_traces", ())
    ]
    if not any(histories):
        raise ReportError(f"{path} has no history of allocations. {HOW_TO_SNAPSHOT}")
    history = max(histories, key=len)
    live: dict[int, Allocation] = {}
    allocations = []
    for moment, event in enumerate(history, 1):
        action, address = event["action"], event["addr"]
        if action == "alloc" or address not in live:
            live[address] = Allocation(int(event["size"]), list(event.get("frames", ())), moment * (action == "alloc"))
            allocations.append(live[address])
            if action == "free_completed":
                live[address].freed = 0
        if action == "free_requested":
            live[address].freed = moment
        elif action == "free_completed":
            live.pop(address).reusable = moment
    for address, block in _active_blocks(segments, histories.index(history)):
        if address not in live:
            freed = None if block["state"] == "active_allocated" else 0
            size = int(block.get("requested_size", block["size"]))
            allocations.append(Allocation(size, list(block.get("frames", ())), freed=freed))
    times = None
    if "time_us" in history[0]:
        times = [0.0, *((event["time_us"] - history[0]["time_us"]) / 1000 for event in history)]
    return Snapshot(path, allocations, times, len(history) + 1)


def _active_blocks(segments: Any, device: int) -> Iterator[tuple[int, Any]]:
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"] if segment["device"] == device else ():
            if block["state"] != "inactive":
                yield block.get("address", address), block
            address += block["size"]
