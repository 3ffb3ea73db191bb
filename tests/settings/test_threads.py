"""How many threads the offloaded update takes."""

import importlib
import os
import types
from unittest import mock

import psutil
import pytest
import torch
from harness.subject import mechanism

TORCHRUN = {"OMP_NUM_THREADS": "1", "TORCHELASTIC_RUN_ID": "job", "LOCAL_WORLD_SIZE": "8"}
LAUNCHER = {"LOCAL_SIZE": "8"}


@pytest.fixture
def threads_in_the_update(monkeypatch, tmp_path):
    """On a node of 64 cores with two threads each."""

    def measure(variables, threads, ancestors=({},), own_cpus=128, job_cpus=128, cgroup=None):
        module, count = importlib.reload(mechanism("offload.threads")), [threads]
        parents = [types.SimpleNamespace(environ=lambda own=own: own) for own in ancestors]
        monkeypatch.setattr(psutil.Process, "parents", lambda _: parents)
        monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 128 if logical else 64)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(own_cpus if pid == os.getpid() else job_cpus))
        monkeypatch.setattr(torch, "get_num_threads", lambda: count[-1])
        monkeypatch.setattr(torch, "set_num_threads", count.append)
        monkeypatch.setattr(module, "_CGROUPS", tmp_path)
        monkeypatch.setattr(module, "_OWN_CGROUP", tmp_path / "own")
        for name, text in (cgroup or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        with mock.patch.dict(os.environ, variables, clear=True), module.update_threads():
            inside = count[-1]
        assert count[-1] == threads
        return inside

    yield measure
    monkeypatch.undo()
    importlib.reload(mechanism("offload.threads"))


V2 = {"own": "0::/pod/job", "pod/cpu.max": "2400000 100000", "pod/job/cpu.max": "max 100000"}
V1 = {"own": "3:cpu,cpuacct:/a", "cpu,cpuacct/cpu.cfs_quota_us": "1600000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
CASES = {
    "torchrun": (8, TORCHRUN, 1, {}),
    "torchrun_through_a_shell": (8, TORCHRUN, 1, {"ancestors": [TORCHRUN, {}]}),
    "the_user_set_one": (1, TORCHRUN, 1, {"ancestors": [{"OMP_NUM_THREADS": "1"}]}),
    "the_user_set_one_without_torchrun": (1, {"OMP_NUM_THREADS": "1"}, 1, {}),
    "the_user_set_many": (32, {**TORCHRUN, "OMP_NUM_THREADS": "32"}, 32, {}),
    "the_script_set_some": (3, TORCHRUN, 3, {}),
    "the_launcher": (8, LAUNCHER, 64, {}),
    "the_script_set_some_under_the_launcher": (20, LAUNCHER, 20, {}),
    "one_rank": (64, {}, 64, {}),
    "a_job_with_some_cores": (2, TORCHRUN, 1, {"own_cpus": 32, "job_cpus": 32}),
    "ranks_that_are_bound": (4, TORCHRUN, 1, {"own_cpus": 8}),
    "a_quota": (3, TORCHRUN, 1, {"cgroup": V2}),
    "an_older_quota": (16, {}, 64, {"cgroup": V1}),
    "fewer_cores_than_ranks": (1, LAUNCHER, 2, {"own_cpus": 4, "job_cpus": 4}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_update_takes_this_ranks_share_unless_the_user_chose(threads_in_the_update, name):
    expected, variables, threads, machine = CASES[name]
    assert threads_in_the_update(variables, threads, **machine) == expected
