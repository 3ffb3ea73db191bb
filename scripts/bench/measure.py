"""Measures jobs on one system, in a process of its own."""

import gc
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from .jobs import Job
from .links import Link
from .network import network
from .peers import join_emulated_world
from .recording import begin_memory_history, record
from .rivals import RIVALS
from .systems import Trainer, build_model, with_deepspeed
from .timing import Generations, Passes, WholeSteps, gigabytes

Row = dict[str, Any]
Family = dict[str, Job]  # jobs that share an engine, since they differ only in accumulation

_WORKSPACES_GB = 0.2  # cuBLAS keeps them for good


@dataclass(frozen=True)
class Series:
    """Jobs that share a process."""

    families: list[Family]
    expandable_segments: bool
    is_real: bool  # one rank, with nothing emulated
    system: str
    links: list[str] | None
    shape: str
    ranks: int
    steps: int | None
    overlay_block: dict[str, Any]
    patched_tree: Path | None
    recordings: Path | None
    budgets: list[float]  # GB, each in turn, after a run with none
    turns: int  # how often each row is measured
    warm_up: int  # the fewest steps before a whole step is timed
    machine: Link | None  # the only link, if it must be there from the start


def measure(series: Series, report: Callable[[Row | None], None]) -> None:
    """Reports None as it begins a family. Stops after one that leaves memory behind, to count against the next."""
    os.environ["DS_OVERLAY"] = "0" if series.system == "stock" else "1"
    if series.system == "patches":
        sys.path.insert(0, str(series.patched_tree))
    if series.expandable_segments:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if series.is_real:
        _join_a_world_of_one()
    else:
        join_emulated_world(series.ranks)
        network.machine = series.machine
    if series.recordings:
        begin_memory_history()
    for family in series.families:
        report(None)
        _measure_family(series, family, report)
        while gc.collect():
            pass
        torch.cuda.empty_cache()
        keeps_pinned_memory = any(job.cpu_adam for job in family.values())  # in torch's cache
        if keeps_pinned_memory or gigabytes("allocated_bytes.all.current") > _WORKSPACES_GB:
            return


def _join_a_world_of_one() -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)


def _measure_family(series: Series, family: Family, report: Callable[[Row], None]) -> None:
    first = next(iter(family.values()))
    shape = first.shape(series.shape)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    budgets = series.budgets if series.system in ("overlay", "patches") else []
    network.use_between_rows()
    model = build_model(first, shape, device)
    if series.system in RIVALS:
        trainer = RIVALS[series.system](first, model, device)
    else:
        trainer = with_deepspeed(first, model, series.overlay_block | ({"memory_budget": 0} if budgets else {}))
    tokens = torch.randint(shape["vocab_size"], first.batch, device=device)
    gc.collect()
    torch.cuda.empty_cache()
    for name, job in family.items():
        if warm := job is not first:
            trainer.set_accumulation(job.accumulation)
        steps, links = series.steps or job.steps, job.links if job.is_real else series.links or job.links
        for budget in (0, *budgets):
            if budgets:
                trainer.set_budget(int(budget * 1e9))
            timer = _timer(job, trainer, tokens, max(_warm_up_steps(job, warm, budget), 0 if warm else series.warm_up))
            for figures in timer.rows([link for link in links for _ in range(series.turns)], steps):
                report(
                    {"job": name, "system": series.system, "steps": steps, "budget": budget}
                    | {
                        "ranks": 1 if series.is_real else series.ranks,
                        "host": psutil.Process().memory_info().rss / 1e9,
                    }
                    | figures
                )
                if series.recordings:
                    stem = f"{name}_{figures['link']}_{series.system}" + f"_{budget:g}GB" * (budget > 0)
                    record(*timer.recorded, series.recordings / stem, trainer.facts(int(figures["peak"] * 1e9)))
    trainer.close()


def _warm_up_steps(job: Job, engine_is_warm: bool, budget: float) -> int:
    """The first update allocates Adam's state, and stock ZeRO-3 first follows its trace in the third micro-batch.

    A new budget takes as many micro-batches to try its blocks and to fill up.
    """
    if budget:
        return math.ceil(3 / job.accumulation)
    return 1 if engine_is_warm else max(2, math.ceil(3 / job.accumulation))


def _timer(job: Job, trainer: Trainer, tokens: torch.Tensor, warm_up: int) -> Generations | WholeSteps | Passes:
    if job.generates:
        return Generations(job, trainer, tokens)
    return WholeSteps(job, trainer, tokens, warm_up) if job.whole_step else Passes(job, trainer, tokens)
