"""The jobs' peak memory on the tests' simulated device, whose reductions are always late, and what a budget saves.

It runs on a CPU, as rank 0 of 8 with emulated peers. The model is narrow and the sequences as much shorter, so memory
and matrix products scale to the full job.
"""

import argparse
import dataclasses
import importlib
import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

import torch

from . import narrow
from .jobs import JOBS
from .peers import join_emulated_world
from .work import Work

_SMALLER = narrow.NARROWER**2
_DEVICE_BYTES = 141 * 10**9  # an H200's
_STEPS = 7  # by then a budget has settled


def measure(name: str, system: str, budget_gb: float | None) -> str:
    os.environ["DS_OVERLAY"] = "0" if system == "stock" else "1"
    sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
    join_emulated_world()
    importlib.import_module("deepspeed").init_distributed("gloo")
    job = JOBS[name]
    if budget_gb is not None:
        budget = {"memory_budget": int(budget_gb * 1e9 / _SMALLER)}
        job = dataclasses.replace(job, config=job.config | {"zero_overlay": budget})
    lengths, peak = itertools.cycle(job.lengths or [job.batch[1]]), 0
    with (
        importlib.import_module("simulator").simulate("late") as device,
        mock.patch.object(device, "total_memory", lambda _: _DEVICE_BYTES // _SMALLER),
        mock.patch.object(narrow, "join_emulated_world"),
    ):
        trainer = narrow.narrow_trainer(job, system)
        for _ in range(_STEPS):
            with Work() as work:
                for length in itertools.islice(lengths, job.accumulation):
                    tokens = torch.zeros(1, length // narrow.NARROWER, dtype=torch.int64)
                    trainer.backward(trainer.forward(input_ids=tokens, labels=tokens).loss)
                    trainer.step()
                    peak = max(peak, device.memory.peak_bytes)  # a budget resets it before a forward
        if system == "stock":
            device.memory.races.clear()
    figures = f"{peak * _SMALLER / 1e9:10.2f}{work.flops * narrow.NARROWER**3 / 1e12:18.0f}"
    return f"{name:<14}{system:<9}{budget_gb or '':>11}{figures}"


def main() -> None:
    jobs = [name for name, job in JOBS.items() if job.whole_step and not (job.cpu_adam or job.sparse or job.no_image)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=["W1", "W4"])
    parser.add_argument("--systems", nargs="+", choices=["stock", "overlay"], default=["stock", "overlay"])
    parser.add_argument("--budgets", nargs="+", type=float, default=[], metavar="GB", help="a further row for each")
    args = parser.parse_args()
    settings = [(system, None) for system in args.systems] + [("overlay", budget) for budget in args.budgets]
    rows = []
    for name, setting in itertools.product(args.jobs, settings):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            rows.append(process.submit(measure, name, *setting).result())
    print(f"\nA simulated device, torch {torch.__version__}. The peak of {_STEPS} steps, and the last one's products.")
    print(f"{'job':<14}{'system':<9}{'budget, GB':>11}{'peak, GB':>10}{'products, TFLOP':>18}", *rows, sep="\n")


if __name__ == "__main__":
    main()
