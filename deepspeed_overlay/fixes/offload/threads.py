# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gives the offloaded update this rank's share of the cores.

torchrun limits each rank to one thread, and DeepSpeed's launcher lets each rank start a thread for every core.
"""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")


@contextlib.contextmanager
def update_threads() -> Iterator[None]:
    """A number of threads that the user has chosen stands."""
    before = torch.get_num_threads()
    if before not in _counts_that_nobody_chose() or before == share_of_cores():
        yield
        return
    torch.set_num_threads(share_of_cores())
    try:
        yield
    finally:
        torch.set_num_threads(before)


@functools.cache
def share_of_cores() -> int:
    """A node's ranks share what their launcher may use, and each may be bound to fewer cores."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    own = _cores_of(os.getpid())
    shared = min(max(own, _cores_of(os.getppid())), _cgroup_quota())
    return max(1, int(min(own, shared / ranks)))


@functools.cache
def _counts_that_nobody_chose() -> frozenset[int]:
    if "MKL_NUM_THREADS" in os.environ:  # which torch prefers, and no launcher sets
        return frozenset()
    if "OMP_NUM_THREADS" in os.environ:
        return frozenset([1] if _torchrun_set_the_threads() else [])
    own = os.getpid()
    return frozenset([psutil.cpu_count(), psutil.cpu_count(logical=False), _cpus_of(own), int(_cores_of(own))])


def _torchrun_set_the_threads() -> bool:
    """It sets the variable only if it wasn't started with it."""
    if os.environ["OMP_NUM_THREADS"] == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        with contextlib.suppress(psutil.Error):
            ancestors = (process.environ() for process in psutil.Process().parents())
            return "OMP_NUM_THREADS" not in next((env for env in ancestors if "TORCHELASTIC_RUN_ID" not in env), {})
    return False


def _cpus_of(process_id: int) -> int:
    return len(os.sched_getaffinity(process_id)) if hasattr(os, "sched_getaffinity") else int(psutil.cpu_count())


def _cores_of(process_id: int) -> float:
    """The update is bound by memory, so a second thread on a core adds nothing."""
    cpus = psutil.cpu_count()
    return float(_cpus_of(process_id) * (psutil.cpu_count(logical=False) or cpus) / cpus)


def _cgroup_quota() -> float:
    """In cores. A cgroup is limited by all those above it too."""
    quota = math.inf
    for line in _read(_OWN_CGROUP).splitlines():
        _, controllers, name = line.split(":", 2)
        for group in (own := Path(name.lstrip("/")), *own.parents):
            folder = _CGROUPS / controllers / group
            files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # of the second version, and of the first
            match " ".join(_read(folder / file) for file in files).split():
                case [time, period] if time.isdigit():
                    quota = min(quota, int(time) / int(period))
    return quota


def _read(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""
