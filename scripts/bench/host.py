"""Host time per layer of ZeRO-3 and FSDP2, on a CPU, as rank 0 of 8 with emulated peers.

The jobs keep their depth but are 64 times narrower, with every size scaled to match. So the kernels take next to no
time, and the calls are those of the full model. A CPU has no streams or events, whose calls are left out.
"""

import argparse
import contextlib
import dataclasses
import gc
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

import torch

from .cpu import DEFAULT_SIZES
from .jobs import JOBS, SHAPES
from .network import network
from .peers import join_emulated_world
from .rivals import with_fsdp2
from .systems import Trainer, build_model, with_deepspeed

SYSTEMS = ("unsharded", "stock", "overlay", "fsdp2")
_NARROWER = 64
_SHAPE = SHAPES["7b"] | {
    key: SHAPES["7b"][key] // _NARROWER for key in ("hidden_size", "intermediate_size", "vocab_size")
}
_BYTE_CONSTANTS = {
    "attach": "BATCH_BYTES_PER_RANK",
    "gradients": "BATCH_BYTES_PER_RANK",
    "gather": "_COALESCED_BYTES_PER_RANK",
}


def micro_batch_of(name: str, system: str, stack: contextlib.ExitStack) -> Callable[[], float]:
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
        import deepspeed  # noqa: F401 (before the fixes, which it imports)

        for module, constant in _BYTE_CONSTANTS.items():
            place = f"deepspeed_overlay.fixes.event_release.{module}"
            full_size = getattr(__import__(place, fromlist=[constant]), constant)
            stack.enter_context(mock.patch(f"{place}.{constant}", 2 * full_size // _NARROWER**2))  # 2 for fp32
        trainer = with_deepspeed(job, model, {})
    tokens = torch.zeros(1, 4, dtype=torch.int64)

    def micro_batch() -> float:
        start = time.perf_counter()
        trainer.backward(trainer.forward(input_ids=tokens)[0].mean())
        seconds = time.perf_counter() - start
        trainer.step()
        return seconds

    return micro_batch


def measure(name: str, system: str) -> str:
    with contextlib.ExitStack() as stack:
        micro_batch = micro_batch_of(name, system, stack)
        for _ in range(4):
            micro_batch()
        gc.collect()
        gc.freeze()
        network.use(network.link)
        seconds = min(micro_batch() for _ in range(12))
    return f"{name:<5}{system:<11}{seconds * 1e3 / _SHAPE['num_hidden_layers']:14.2f}{network.collectives / 12:13.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=["L", "M3", "M4"], default=["L", "M3", "M4"])
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    args = parser.parse_args()
    rows = []
    for name in args.jobs:
        for system in args.systems:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                rows.append(process.submit(measure, name, system).result())
    print(f"\nCPU, torch {torch.__version__}, rank 0 of 8 with emulated peers. The best of 12 micro-batches.")
    print(f"{'job':<5}{'system':<11}{'ms per layer':>14}{'collectives':>13}", *rows, sep="\n")


if __name__ == "__main__":
    main()
