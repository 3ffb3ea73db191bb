"""The benchmark still runs, at a size that measures nothing."""

import json
import subprocess
import sys

from .processes import ROOT


def test_tiny_shape_runs(tmp_path):
    arguments = ["--shape", "tiny", "--jobs", "M1", "--steps", "1", "--json", tmp_path / "rows.json"]
    command = [sys.executable, "-m", "scripts.bench.steps", *arguments]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=ROOT)
    assert run.returncode == 0, run.stderr
    assert "emulated peers" in run.stdout
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [(row["job"], row["system"]) for row in rows] == [("M1", "stock"), ("M1", "overlay")]
    assert all(row["ms"] > 0 for row in rows)
