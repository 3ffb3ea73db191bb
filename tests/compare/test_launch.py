"""compare.sh's ranks end with it, and a death or a hang is reported. Small scripts play the ranks."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness.processes import ROOT

from deepspeed_overlay.compare import CompareError, launch
from deepspeed_overlay.compare.job import Job, Machine, Model

JOB = Job(Model(None, False, 8, 16, 4), Machine(0), {}, 2)
PRELUDE = """
import os, pathlib, sys, time
folder, rank = pathlib.Path(sys.argv[1]), os.environ["RANK"]
"""


def failure_of(script, monkeypatch, folder):
    monkeypatch.setattr(launch, "RANK_COMMAND", [sys.executable, "-uc", PRELUDE + script])
    before = set(psutil.Process().children())
    with pytest.raises(CompareError) as error:
        launch.run(JOB, False, folder / "stock", print)
    assert set(psutil.Process().children()) <= before
    return str(error.value)


@pytest.mark.parametrize(
    ("death", "cause"),
    [
        ("sys.exit(3)", "exit code 3"),
        ("sys.exit(0)", "exit code 0"),
        ("os.kill(os.getpid(), 9)", "perhaps for lack of memory"),
        ("(folder / 'rank1.error').write_text('OSError: disk full'); sys.exit(1)", "OSError: disk full"),
    ],
)
def test_a_dead_rank_ends_the_run(monkeypatch, tmp_path, death, cause):
    message = failure_of(f"if rank == '1': print('last words'); {death}\ntime.sleep(600)", monkeypatch, tmp_path)
    assert message.startswith("rank 1 of the stock run died") and cause in message
    assert Path(message.partition("(log: ")[2].removesuffix(")")).read_text() == "last words\n"


def test_a_hang_ends_the_run(monkeypatch, tmp_path):
    monkeypatch.setattr(launch, "PATIENCE_SECONDS", 0.3)
    assert "no progress for 0.3 s" in failure_of("time.sleep(600)", monkeypatch, tmp_path)


def test_a_rank_dies_with_its_parent(tmp_path):
    os.mkfifo(tmp_path / "job")  # the rank would wait here for ever
    env = {**launch.rank_environment(JOB, 0, False), "PYTHONPATH": str(ROOT)}
    command = [*launch.RANK_COMMAND, tmp_path]
    # No input: the pipe closes at once, as it does when the parent is killed.
    rank = subprocess.run(command, env=env, input=b"", start_new_session=True, timeout=60)
    assert rank.returncode == -signal.SIGKILL


@pytest.mark.parametrize(("cards", "local_ranks", "hosts"), [(1, "0000", 4), (2, "0101", 4), (4, "0123", 1)])
def test_ranks_pose_as_hosts_only_to_share_a_card(cards, local_ranks, hosts):
    job = Job(JOB.model, Machine(cards), {}, 4)
    environments = [launch.rank_environment(job, rank, True) for rank in range(4)]
    assert "".join(env["LOCAL_RANK"] for env in environments) == local_ranks
    assert len({env.get("NCCL_HOSTID") for env in environments}) == hosts
