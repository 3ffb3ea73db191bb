"""Records one step of a job: a profiler trace, and a memory snapshot."""

import gzip
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

_SPIN_KERNEL = b"emulated_collective"


def begin_memory_history() -> None:
    """Call before the model is built, so that a snapshot can tell what the resident memory is.

    Stacks are taken at allocations only: taking one at a free fails while checkpointing raises to end a recomputation.
    """
    torch.cuda.memory._record_memory_history("state", context="state", stacks="python")


def record(passes: Callable[[], object], update: Callable[[], object], stem: Path, collective: str) -> None:
    """Runs two more steps, and leaves what ``update`` does out of both recordings."""
    torch.cuda.synchronize()
    with torch.profiler.profile() as profile:
        passes()
        torch.cuda.synchronize()
    update()
    torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile(suffix=".json") as raw:
        profile.export_chrome_trace(raw.name)
        # Trace tools know a collective by its name, and an emulated one is a kernel that spins.
        trace = Path(raw.name).read_bytes().replace(_SPIN_KERNEL, f"ncclDevKernel_Emulated{collective}".encode())
    stem.with_name(f"{stem.name}.trace.json.gz").write_bytes(gzip.compress(trace, compresslevel=3))
    torch.cuda.memory._record_memory_history("all", context="alloc", stacks="python", clear_history=True)
    passes()
    torch.cuda.memory._dump_snapshot(f"{stem}.snapshot.pickle")
    update()
    begin_memory_history()
