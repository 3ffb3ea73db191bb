"""Makes the small recordings in tests/data, on two NCCL ranks that may share one GPU.

Usage: torchrun --nproc-per-node 2 scripts/dev/record_samples.py FOLDER
"""

import contextlib
import gzip
import json
import os
import pickle
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import deepspeed
import torch

from deepspeed_overlay.compare.shared_card import card_environment

WIDTH, LAYERS = 1024, 6
SYSTEMS = {"stock": dict.fromkeys(["reduce_ring", "event_release", "free_on_delete"], False), "fixed": {}}


@contextlib.contextmanager
def engine_for(stage: int, system: str) -> Iterator[Any]:
    layers = [part for _ in range(LAYERS) for part in (torch.nn.Linear(WIDTH, WIDTH, bias=False), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers)
    zero = {
        "stage": stage,
        "overlap_comm": True,
        "reduce_bucket_size": WIDTH**2,
        "stage3_prefetch_bucket_size": WIDTH**2,
    }
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": zero,
        "zero_overlay": SYSTEMS[system],
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
    yield engine
    engine.destroy()


def train(engine: Any, rows: int, steps: int) -> None:
    for _ in range(steps):
        engine.backward(engine(torch.ones(rows, WIDTH, device="cuda")).mean())
        engine.step()
    torch.cuda.synchronize()


def record_trace(system: str, path: Path) -> None:
    """ZeRO-2, where rank 1 has four times the work of rank 0."""
    rows = 8192 * 4 ** torch.distributed.get_rank()
    with engine_for(2, system) as engine:
        train(engine, rows, 2)
        torch.distributed.barrier()
        with torch.profiler.profile() as profile:
            train(engine, rows, 1)
    profile.export_chrome_trace(str(path))
    trace = json.loads(gzip.decompress(path.read_bytes()))
    for key in ("traceName", "host_name"):
        trace.pop(key, None)
    path.write_bytes(gzip.compress(json.dumps(trace).encode()))


def record_snapshot(system: str, path: Path) -> None:
    """ZeRO-3, in its fourth step."""
    torch.cuda.memory._record_memory_history("state", context="state", stacks="python")
    with engine_for(3, system) as engine:
        train(engine, 64, 3)
        torch.cuda.memory._record_memory_history("all", context="alloc", stacks="python", clear_history=True)
        torch.cuda.reset_peak_memory_stats()
        train(engine, 64, 1)
        snapshot = torch.cuda.memory._snapshot()
        snapshot["allocator_stats"] = dict(torch.cuda.memory_stats())  # for the tests to compare with
    torch.cuda.memory._record_memory_history(None)
    blocks = [block for segment in snapshot["segments"] for block in (segment, *segment["blocks"])]
    for entry in (*blocks, *snapshot["device_traces"][torch.cuda.current_device()]):
        for frame in entry.get("frames", ()):
            frame["filename"] = re.sub(
                r"^.*/(?=(torch|deepspeed|deepspeed_overlay|scripts)/)|^.*/(?=python3)", "", frame["filename"]
            )
    if torch.distributed.get_rank() == 0:
        path.write_bytes(gzip.compress(pickle.dumps(snapshot)))


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    os.environ.update(card_environment(rank, rank, 2, torch.cuda.device_count()))
    folder.mkdir(parents=True, exist_ok=True)
    deepspeed.init_distributed()
    for system in SYSTEMS:
        record_trace(system, folder / f"zero2-{system}-rank{rank}.json.gz")
        record_snapshot(system, folder / f"zero3-{system}.pickle.gz")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
