"""Records one step of a job: a profiler trace, and a memory snapshot."""

import gzip
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from .network import network


def begin_memory_history() -> None:
    """Call before the model is built, so that a snapshot can tell what the resident memory is.

    Stacks are taken at allocations only: taking one at a free fails while checkpointing raises to end a recomputation.
    """
    torch.cuda.memory._record_memory_history("state", context="state", stacks="python")


def record(passes: Callable[[], object], update: Callable[[], object], stem: Path, facts: dict[str, int]) -> None:
    """Runs two more steps, and leaves what ``update`` does out of both recordings."""
    torch.cuda.synchronize()
    labels: list[dict[str, Any]] = []
    network.labels = labels
    with torch.profiler.profile() as profile:
        passes()
        torch.cuda.synchronize()
    network.labels = None
    update()
    torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile(suffix=".json") as raw:
        profile.export_chrome_trace(raw.name)
        trace = json.loads(Path(raw.name).read_bytes())
    label_collectives(trace["traceEvents"], labels)
    text = json.dumps(trace | {"zero_overlay": facts})
    stem.with_name(f"{stem.name}.trace.json.gz").write_bytes(gzip.compress(text.encode(), compresslevel=3))
    torch.cuda.memory._record_memory_history("all", context="alloc", stacks="python", clear_history=True)
    passes()
    torch.cuda.memory._dump_snapshot(f"{stem}.snapshot.pickle")
    update()
    begin_memory_history()


def label_collectives(events: list[dict[str, Any]], labels: Sequence[dict[str, Any]]) -> None:
    """Trace tools know a collective by its name and arguments, and an emulated one is a kernel that spins."""
    spins = [event for event in events if event.get("cat") == "kernel" and event["name"] == "emulated_collective"]
    for event, label in zip(sorted(spins, key=lambda event: event["args"]["correlation"]), labels, strict=True):
        event["name"] = "ncclDevKernel_Emulated"
        event["args"] |= label
