"""What a memory budget saves of recomputation, on one real CPU core with nothing emulated.

The job is W1 on one rank, in fp32, on a model that a CPU trains in about a second a step. The engines take turns.
"""

import argparse
import dataclasses
import os
import statistics
import time

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")

import torch

from .jobs import JOBS, SHAPES
from .systems import build_model, with_deepspeed

SHAPE = SHAPES["7b"] | {"hidden_size": 448, "intermediate_size": 2368, "num_hidden_layers": 4, "vocab_size": 2048}
SHAPE |= {"num_attention_heads": 7, "num_key_value_heads": 1}
TOKENS, WARM_UP = 1024, 3
ROWS = {  # whether it has checkpointing, whether that is reentrant, and the budget
    "No checkpointing": (False, False, "auto"),
    "Non-reentrant": (True, False, "auto"),
    "Non-reentrant, with a budget": (True, False, "100%"),
    "Reentrant": (True, True, "auto"),
    "Reentrant, with a budget": (True, True, "100%"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=7)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    trainers = {}
    for name, (checkpointing, reentrant, budget) in ROWS.items():
        job = dataclasses.replace(JOBS["W1"], dtype=torch.float32, checkpointing=checkpointing, reentrant=reentrant)
        trainers[name] = with_deepspeed(job, build_model(job, SHAPE, "cpu"), {"memory_budget": budget})
    tokens = torch.randint(SHAPE["vocab_size"], (1, TOKENS))
    seconds: dict[str, list[float]] = {name: [] for name in ROWS}
    losses = {}
    for _ in range(WARM_UP + steps):
        for name, trainer in trainers.items():
            start = time.process_time()
            trainer.backward(loss := trainer.forward(input_ids=tokens, labels=tokens).loss)
            trainer.step()
            seconds[name].append(time.process_time() - start)
            losses[name] = loss.item()
    print(f"\nOne CPU core, torch {torch.__version__}. The median of {steps} whole steps, and the last loss.")
    for name in ROWS:
        print(f"{name:<30}{1000 * statistics.median(seconds[name][WARM_UP:]):8.0f} ms{losses[name]:22.15f}")


if __name__ == "__main__":
    main()
