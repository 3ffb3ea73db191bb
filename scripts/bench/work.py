"""What a ZeRO-3 or FSDP2 step of job W asks of the device, counted on a CPU, as rank 0 of 8 with emulated peers.

The model is narrow and the sequence as much shorter, so the products scale to the full job exactly.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from .jobs import JOBS
from .narrow import NARROWER, narrow_trainer

SYSTEMS = ("stock", "overlay", "fsdp2")


class Work(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations = 0  # on tensors, other than views
        self.flops = 0  # of matrix products, so without attention's

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # its operations on the shards follow
            return NotImplemented
        self.operations += func.namespace == "aten" and not func.is_view
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        return func(*args, **(kwargs or {}))


def measure(system: str) -> str:
    job = JOBS["W1-stage3"]
    trainer = narrow_trainer(job, system)
    tokens = torch.zeros(1, job.batch[1] // NARROWER, dtype=torch.int64)
    for _ in range(4):
        with Work() as passes:
            trainer.backward(trainer.forward(input_ids=tokens, labels=tokens).loss)
        with Work() as update:
            trainer.step()
    return f"{system:<9}{passes.flops * NARROWER**3 / 1e12:18.1f}{update.operations:26}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    rows = []
    for system in parser.parse_args().systems:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            rows.append(process.submit(measure, system).result())
    print(f"\nCPU, torch {torch.__version__}, rank 0 of 8 with emulated peers. The fourth step.")
    print(f"{'system':<9}{'products, TFLOP':>18}{'operations in the update':>26}", *rows, sep="\n")


if __name__ == "__main__":
    main()
