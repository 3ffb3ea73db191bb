"""Real recordings from two NCCL ranks on one H100, made by scripts/dev/record_samples.py."""

import gzip
import pickle
import subprocess
import sys
from pathlib import Path

import matplotlib.colors
import matplotlib.image
import numpy as np
import pytest

DATA = Path(__file__).parents[1] / "data"


def traces(system):
    return sorted(DATA.glob(f"zero2-{system}-*"))


def snapshot(system):
    return DATA / f"zero3-{system}.pickle.gz"


@pytest.mark.parametrize(("system", "percent"), [("stock", [7.52, 48.52]), ("fixed", [9.94, 54.8])])
def test_overlap_agrees_with_holistic_trace_analysis(report, system, percent):
    """`percent` is from its get_comm_comp_overlap(), in release 0.5.0, which rounds times to microseconds."""
    tables = report(*traces(system), "--json")["time"]["ms_by_rank"].values()
    assert [100 * table["overlap"] / table["collective"] for table in tables] == pytest.approx(percent, abs=0.2)


def test_stock_stalls_and_the_fix_does_not(report):
    stock, fixed = (report(*traces(system), "--json")["time"] for system in ("stock", "fixed"))
    assert stock["ms_by_rank"]["0"]["backward_stalls"] > 30
    assert fixed["ms_by_rank"]["0"]["backward_stalls"] < 0.1
    assert "has the ZeRO-1/2 fix already" in fixed["notes"][-1]


def test_the_rank_with_four_times_the_work_is_found(report):
    time = report(*traces("stock"), "--json")["time"]
    assert (time["late_rank"]["rank"], time["late_rank"]["always"]) == (1, True)
    assert time["forecast"]["reachable_ms"] > 0.95 * time["forecast"]["ms"]


@pytest.mark.parametrize(("system", "weights", "withheld"), [("stock", 6, True), ("fixed", 2, False)])
def test_the_peak_is_the_allocators_own(report, system, weights, withheld):
    allocator = pickle.loads(gzip.decompress(snapshot(system).read_bytes()))["allocator_stats"]
    memory = report(snapshot(system), "--json")["memory"]
    assert memory["peak_bytes"] == allocator["requested_bytes.all.peak"]
    assert memory["most_gathered_bytes"] == weights * 4 * 1024**2
    assert (memory["bytes_at_peak"]["freed_not_reusable"] > 0) is withheld


def test_side_by_side(report, tmp_path):
    picture = tmp_path / "both.png"
    text = report(
        *traces("fixed"), snapshot("fixed"), "--baseline", *traces("stock"), snapshot("stock"), "--plot", picture
    )
    assert "stalls during backward 17.4 0.0" in text and "Peak 139.72 116.65" in text
    pixels = matplotlib.image.imread(picture)[..., :3]
    waste = np.isclose(pixels, matplotlib.colors.to_rgb("#d55e00"), atol=0.01).all(axis=-1)
    left, right = (half.sum() for half in np.array_split(waste, 2, axis=1))
    assert left > 10 * right > 0  # the right half has the legend's


def test_it_needs_neither_torch_nor_deepspeed():
    script = "import sys; sys.modules.update(torch=None, deepspeed=None); import deepspeed_overlay.__main__"
    run = subprocess.run([sys.executable, "-c", script, "report", *traces("stock")], capture_output=True, text=True)
    assert run.returncode == 0 and "Forecast" in run.stdout, run.stderr
