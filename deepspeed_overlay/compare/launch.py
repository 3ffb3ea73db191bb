"""Starts the ranks of one run, watches them, and leaves none behind."""

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from . import CompareError
from .job import PROGRESS, Job, Run, fixes_logged, run_variables
from .shared_card import card_environment

RANK_COMMAND = [sys.executable, "-u", "-m", f"{__package__}.rank"]
PATIENCE_SECONDS = 900.0  # for any one stage: starting, building the model, or a step


def run(job: Job, fixes: bool, folder: Path, show: Callable[[str], None], budget: str | None = None) -> Run:
    """``folder`` is created, and holds the ranks' logs afterwards."""
    folder.mkdir()
    (folder / "job").write_bytes(pickle.dumps(job))
    show(f"starting {job.ranks} ranks")
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for rank in range(job.ranks):
            with _log(folder, rank).open("wb") as log:
                process = subprocess.Popen(
                    [*RANK_COMMAND, str(folder)],
                    env=rank_environment(job, rank, fixes, budget),
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            cleanup.callback(_end, process)
            ranks.append(process)
        _watch(ranks, folder, show)
    results = [pickle.loads((folder / f"rank{rank}.result").read_bytes()) for rank in range(job.ranks)]
    return Run(results, fixes_logged(_log(folder, 0)))


def rank_environment(job: Job, rank: int, fixes: bool, budget: str | None = None) -> dict[str, str]:
    cards = job.machine.cards
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    env = {"OMP_NUM_THREADS": str(max(cores // job.ranks, 1)), **os.environ}
    env.update(
        run_variables(fixes, budget),
        DS_ACCELERATOR="cuda" if cards else "cpu",
        RANK=str(rank),
        WORLD_SIZE=str(job.ranks),
        PATH=os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)]),  # ninja, to compile CPU Adam
        HF_HUB_OFFLINE="1",  # the model is in the cache by now
    )
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    if cards:
        env.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS repeats its results across streams only so
    else:
        # glibc then maps each tensor on its own and unmaps it when freed, so resident memory follows what is live.
        env.update(MALLOC_MMAP_THRESHOLD_="65536", CUDA_VISIBLE_DEVICES="")
    return env | card_environment(rank, rank, job.ranks, cards)


def _watch(ranks: list[subprocess.Popen[bytes]], folder: Path, show: Callable[[str], None]) -> None:
    shown, deadline = 0, time.monotonic() + PATIENCE_SECONDS
    while True:
        for progress in _progress(folder)[shown:]:
            show(progress)
            shown, deadline = shown + 1, time.monotonic() + PATIENCE_SECONDS
        if all((folder / f"rank{rank}.result").exists() for rank in range(len(ranks))):
            return
        if dead := {rank: process.returncode for rank, process in enumerate(ranks) if process.poll() is not None}:
            raise CompareError(_first_death(dead, folder))
        if time.monotonic() > deadline:
            raise CompareError(f"the ranks made no progress for {PATIENCE_SECONDS:g} s (log: {_log(folder, 0)})")
        time.sleep(0.1)


def _first_death(codes: dict[int, int], folder: Path) -> str:
    """The other ranks soon fail for want of their peer, so a silent death or the earliest error is the cause."""
    errors = {rank: folder / f"rank{rank}.error" for rank in codes}
    rank = min(codes, key=lambda rank: errors[rank].stat().st_mtime_ns if errors[rank].exists() else 0)
    if errors[rank].exists():
        cause = errors[rank].read_text()
    elif codes[rank] == -signal.SIGKILL:
        cause = "killed, perhaps for lack of memory"
    else:
        cause = f"signal {-codes[rank]}" if codes[rank] < 0 else f"exit code {codes[rank]}"
    return f"rank {rank} of the {folder.name} run died: {cause} (log: {_log(folder, rank)})"


def _end(process: subprocess.Popen[bytes]) -> None:
    with process, contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)  # with whatever it started, such as a compiler


def _log(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.log"


def _progress(folder: Path) -> list[str]:
    """From the finished lines of rank 0's log."""
    return re.findall(rf"^{PROGRESS}(.*)\n", _log(folder, 0).read_text(errors="replace"), re.MULTILINE)
