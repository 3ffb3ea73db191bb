"""Host time per layer of ZeRO-3 and FSDP2, on a CPU, as rank 0 of 8 with emulated peers.

The model is narrow, with the calls of the full one. A CPU has no streams or events, whose calls are left out.
A system that ends in "-kept" keeps every weight gathered through a step.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

import torch

from .jobs import JOBS
from .narrow import narrow_shape, narrow_trainer
from .network import network

SYSTEMS = ("unsharded", "stock", "overlay", "fsdp2", "overlay-kept", "fsdp2-kept")
_TURNS = 25


@functools.cache
def micro_batch_of(name: str, system: str) -> Callable[[], float]:
    """Returns a function that runs one, and gives the seconds of its forward and backward."""
    trainer = narrow_trainer(dataclasses.replace(JOBS[name], dtype=torch.float32), system)
    tokens = torch.zeros(1, 4, dtype=torch.int64)

    def micro_batch() -> float:
        start = time.perf_counter()
        trainer.backward(trainer.forward(input_ids=tokens)[0].mean())
        seconds = time.perf_counter() - start
        trainer.step()
        return seconds

    for _ in range(max(4, 3 * JOBS[name].accumulation)):  # a memory budget is filled in the third step
        micro_batch()
    gc.collect()
    gc.freeze()
    return micro_batch


def run_one(name: str, system: str) -> tuple[float, int]:
    """Milliseconds per layer, and collectives."""
    micro_batch = micro_batch_of(name, system)
    network.use(network.link)
    return micro_batch() * 1e3 / narrow_shape()["num_hidden_layers"], network.collectives


def measure(name: str, systems: list[str]) -> list[str]:
    """The systems take turns, each in its own process, since a machine's speed drifts."""
    with contextlib.ExitStack() as stack:
        fork = multiprocessing.get_context("fork")
        processes = {system: stack.enter_context(ProcessPoolExecutor(1, fork)) for system in systems}
        turns = [[processes[s].submit(run_one, name, s).result() for s in systems] for _ in range(_TURNS)]
    return [
        f"{name:<5}{system:<14}{statistics.median(ms for ms, _ in own):14.2f}{min(count for _, count in own):13}"
        for system, own in zip(systems, zip(*turns, strict=True), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=["L", "M3", "M4"], default=["L", "M3", "M4"])
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    args = parser.parse_args()
    rows = [row for name in args.jobs for row in measure(name, args.systems)]
    print(f"\nCPU, torch {torch.__version__}, rank 0 of 8 with emulated peers. Median of {_TURNS} micro-batches.")
    print(f"{'job':<5}{'system':<14}{'ms per layer':>14}{'collectives':>13}", *rows, sep="\n")


if __name__ == "__main__":
    main()
