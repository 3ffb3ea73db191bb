"""Real stacks at their own pins. They need an environment of their own: see docs/compatibility.md."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def train(stack, stage, folder, switch):
    """Returns each rank's losses, and the log."""
    folder.mkdir()
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc_per_node=2", "--module", f"harness.pinned.{stack}_job", folder, str(stage)]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, "DS_OVERLAY": switch}
    run = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-6000:]
    return [json.loads((folder / f"losses{rank}.json").read_text()) for rank in (0, 1)], run.stdout


@pytest.mark.parametrize(("stage", "line"), [(2, "ZeRO-2 reduce_ring"), (3, "ZeRO-3 event_release is on")])
@pytest.mark.parametrize("stack", ["llama_factory", "lightning"])
def test_losses_equal_stocks(stack, stage, line, tmp_path):
    if importlib.util.find_spec(stack.replace("_", "")) is None:
        pytest.skip(f"needs {stack}")
    if stack == "llama_factory" and "LLAMA_FACTORY" not in os.environ:
        pytest.fail("Set LLAMA_FACTORY to a checkout of it, for its example configs.")
    expected, stock_log = train(stack, stage, tmp_path / "stock", "0")
    losses, log = train(stack, stage, tmp_path / "fixed", "1")
    assert losses == expected
    assert len(losses[0]) >= 8 and losses[0][-1] < losses[0][0]
    assert f"zero_overlay: {line}" in log and "keeps its stock behaviour" not in log
    assert "zero_overlay: " not in stock_log
