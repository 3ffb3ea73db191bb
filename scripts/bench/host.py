"""Host time per layer of ZeRO-3 and FSDP2, on a CPU, as rank 0 of 8 with emulated peers.

The jobs keep their depth but are 64 times narrower, with every size scaled to match. So the kernels take next to no
time, and the calls are those of the full model. A CPU has no streams or events, whose calls are left out.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import importlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

import torch

from .cpu import DEFAULT_SIZES
from .jobs import JOBS, SHAPES
from .network import network
from .peers import join_emulated_world
from .rivals import with_fsdp2
from .systems import Trainer, build_model, with_deepspeed

SYSTEMS = ("unsharded", "stock", "overlay", "fsdp2")
_TURNS = 25
_NARROWER = 64
_SHAPE = SHAPES["7b"] | {
    key: SHAPES["7b"][key] // _NARROWER for key in ("hidden_size", "intermediate_size", "vocab_size")
}
_BYTE_CONSTANTS = {
    "attach": "BATCH_BYTES_PER_RANK",
    "gradients": "BATCH_BYTES_PER_RANK",
    "gather": "_COALESCED_BYTES_PER_RANK",
}


@functools.cache
def micro_batch_of(name: str, system: str) -> Callable[[], float]:
    """Returns a function that runs one, and gives the seconds of its forward and backward."""
    os.environ["DS_OVERLAY"] = "0" if system == "stock" else "1"
    torch.set_num_threads(1)
    join_emulated_world()
    zero = {key: int(size / _NARROWER**2) for key, size in DEFAULT_SIZES.items()}
    zero["stage3_param_persistence_threshold"] = 100  # the norms and the smaller adapters, as at full size
    job = JOBS[name]
    job = dataclasses.replace(job, zero=job.zero | zero, dtype=torch.float32, lora_rank=min(job.lora_rank, 1))
    model = build_model(job, _SHAPE, "cpu")
    if system == "unsharded":
        trainer = Trainer(model, torch.Tensor.backward, model.zero_grad)
    elif system == "fsdp2":
        trainer = with_fsdp2(job, model, "cpu")
    else:
        importlib.import_module("deepspeed")  # before the fixes, which it imports
        for file, constant in _BYTE_CONSTANTS.items():
            constants = vars(importlib.import_module(f"deepspeed_overlay.fixes.event_release.{file}"))
            constants[constant] = 2 * constants[constant] // _NARROWER**2  # 2 for fp32
        trainer = with_deepspeed(job, model, {})
    tokens = torch.zeros(1, 4, dtype=torch.int64)

    def micro_batch() -> float:
        start = time.perf_counter()
        trainer.backward(trainer.forward(input_ids=tokens)[0].mean())
        seconds = time.perf_counter() - start
        trainer.step()
        return seconds

    for _ in range(4):
        micro_batch()
    gc.collect()
    gc.freeze()
    return micro_batch


def run_one(name: str, system: str) -> tuple[float, int]:
    """Milliseconds per layer, and collectives."""
    micro_batch = micro_batch_of(name, system)
    network.use(network.link)
    return micro_batch() * 1e3 / _SHAPE["num_hidden_layers"], network.collectives


def measure(name: str, systems: list[str]) -> list[str]:
    """The systems take turns, each in its own process, since a machine's speed drifts."""
    with contextlib.ExitStack() as stack:
        fork = multiprocessing.get_context("fork")
        processes = {system: stack.enter_context(ProcessPoolExecutor(1, fork)) for system in systems}
        turns = [[processes[s].submit(run_one, name, s).result() for s in systems] for _ in range(_TURNS)]
    return [
        f"{name:<5}{system:<11}{statistics.median(ms for ms, _ in own):14.2f}{min(count for _, count in own):13}"
        for system, own in zip(systems, zip(*turns, strict=True), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=["L", "M3", "M4"], default=["L", "M3", "M4"])
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    args = parser.parse_args()
    rows = [row for name in args.jobs for row in measure(name, args.systems)]
    print(f"\nCPU, torch {torch.__version__}, rank 0 of 8 with emulated peers. Median of {_TURNS} micro-batches.")
    print(f"{'job':<5}{'system':<11}{'ms per layer':>14}{'collectives':>13}", *rows, sep="\n")


if __name__ == "__main__":
    main()
