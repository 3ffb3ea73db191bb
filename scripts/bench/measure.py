"""Times one job on one system, in a process of its own."""

import gc
import os
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .jobs import JOBS, LINKS, SHAPES, Job
from .peers import join_emulated_world, network
from .systems import PEERS, Trainer, build_model, with_deepspeed

WARM_UP_MICRO_BATCHES = 3  # stock ZeRO-3 records its trace in the second, and first follows it in the third


@dataclass(frozen=True)
class Case:
    job: str
    system: str
    links: list[str]
    shape: str
    steps: int
    overlay_block: dict[str, Any]
    patched_tree: Path | None


def measure(case: Case) -> list[dict[str, Any]]:
    job, shape = JOBS[case.job], SHAPES[case.shape]
    os.environ["DS_OVERLAY"] = "0" if case.system == "stock" else "1"
    if case.system == "patches":
        sys.path.insert(0, str(case.patched_tree))
    if job.zero["stage"] == 3:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    join_emulated_world()
    model = build_model(job, shape, device)
    if case.system in PEERS:
        trainer = PEERS[case.system](job, model, device)
    else:
        trainer = with_deepspeed(job, model, case.overlay_block)
    tokens = torch.randint(shape["vocab_size"], job.batch, device=device)
    gc.collect()
    gc.freeze()  # a full collection in the middle of a step would be timed
    torch.cuda.empty_cache()
    warm_up_steps = -(-WARM_UP_MICRO_BATCHES // job.accumulation)
    first_peak = max(_step(job, trainer, tokens)["peak"] for _ in range(warm_up_steps))
    rows = []
    for link in case.links:
        network.link = LINKS[link]
        steps = [_step(job, trainer, tokens) for _ in range(case.steps)]
        times = [step["ms"] for step in steps]
        row: dict[str, Any] = {"job": case.job, "link": link, "system": case.system}
        row |= {"ms": statistics.median(times), "fastest": min(times), "slowest": max(times)}
        row |= {key: max(step[key] for step in steps) for key in ("resident", "peak", "reserved")}
        rows.append(row | {"above": row["peak"] - row["resident"], "first": first_peak})
    return rows


def _step(job: Job, trainer: Trainer, tokens: torch.Tensor) -> dict[str, float]:
    """Milliseconds per micro-batch and GB, from the first forward to the end of the last backward's reductions."""
    _settle()
    result = {"resident": _gigabytes("allocated_bytes.all.current")}
    start = time.perf_counter()
    for micro_batch in range(job.accumulation):
        if micro_batch:
            trainer.step()  # updates nothing
        loss = trainer.forward(input_ids=tokens)[0].mean()
        network.begin_backward()
        trainer.backward(loss)
    if tokens.is_cuda:
        torch.cuda.synchronize()
    result["ms"] = (time.perf_counter() - start) * 1000 / job.accumulation
    result |= {"peak": _gigabytes("active_bytes.all.peak"), "reserved": _gigabytes("reserved_bytes.all.peak")}
    trainer.step()
    return result


def _settle() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.empty(1, device="cuda")  # makes the allocator take back what record_stream withheld
        torch.cuda.reset_peak_memory_stats()


def _gigabytes(statistic: str) -> float:
    return torch.cuda.memory_stats()[statistic] / 1e9 if torch.cuda.is_available() else 0.0
