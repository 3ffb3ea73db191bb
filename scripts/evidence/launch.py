"""Starts the ranks of a job on this machine, and prepares each rank for a machine with or without GPUs."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from deepspeed_overlay.compare.shared_card import card_environment

CARDS = torch.cuda.device_count()
DTYPE = torch.bfloat16 if CARDS else torch.float32
SYSTEMS = ("stock", "fixed")


def run_ranks(
    arguments: Sequence[object],
    ranks: int,
    system: str,
    log: Path,
    budget: str | None = None,
    should_kill: Callable[[], bool] = lambda: False,
) -> list[int]:
    """Runs ``python -m ARGUMENTS`` on each rank, and returns the exit codes.

    All ranks get SIGKILL once ``should_kill`` says so, or once one of them has failed.
    """
    command = [sys.executable, "-m", *map(str, arguments)]
    shared = _environment(ranks, system, budget)
    processes: list[subprocess.Popen[bytes]] = []
    try:
        with log.open("w") as output:
            for rank in range(ranks):
                environment = {**shared, "RANK": str(rank), **card_environment(rank, rank, ranks, CARDS)}
                processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
        while None in (codes := [process.poll() for process in processes]) and not any(codes) and not should_kill():
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
    return [process.wait() for process in processes]


def prepare_rank() -> None:
    """Makes this rank repeat its results, and lets the Trainer use DeepSpeed on CPUs."""
    import deepspeed
    from accelerate import DistributedType, PartialState  # type: ignore[import-untyped]

    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    if not CARDS:
        # accelerate knows no backend for DeepSpeed on CPUs, and would take each rank for a job of its own.
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"


def yield_to_gloo() -> None:
    """Keeps gloo's reader thread from preempting the thread whose lock it needs. The ranks inherit the policy."""
    if hasattr(os, "SCHED_BATCH") and not CARDS:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _environment(ranks: int, system: str, budget: str | None) -> Mapping[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return {
        "OMP_NUM_THREADS": "1",
        **{name: value for name, value in os.environ.items() if not name.startswith("DS_OVERLAY")},
        **({"DS_OVERLAY_MEMORY_BUDGET": budget} if budget else {}),
        "DS_OVERLAY": "0" if system == "stock" else "require",
        "DS_ACCELERATOR": "cuda" if CARDS else "cpu",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
    }
