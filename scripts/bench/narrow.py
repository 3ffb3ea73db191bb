"""The jobs on a CPU, as rank 0 of 8 with emulated peers.

They keep their depth but are 64 times narrower, with every size scaled to match. So the kernels take next to no time,
and the calls are those of the full model.
"""

import dataclasses
import importlib
import os

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

import torch

from .cpu import DEFAULT_SIZES
from .jobs import SHAPES, Job
from .peers import join_emulated_world
from .rivals import with_fsdp2
from .systems import Trainer, build_model, with_deepspeed

NARROWER = 64
SHAPE = SHAPES["7b"] | {
    key: SHAPES["7b"][key] // NARROWER for key in ("hidden_size", "intermediate_size", "vocab_size")
}
_BYTE_CONSTANTS = {
    "zero3.sizes": "_BATCH_BYTES_PER_RANK",
    "common.collectives": "_COALESCED_BYTES_PER_RANK",
}


def narrow_trainer(job: Job, system: str) -> Trainer:
    """Once in a process. The sizes in bytes are scaled from those of bf16."""
    os.environ["DS_OVERLAY"] = "0" if system == "stock" else "1"
    torch.set_num_threads(1)
    join_emulated_world()
    zero = {key: int(size / NARROWER**2) for key, size in DEFAULT_SIZES.items()}
    zero["stage3_param_persistence_threshold"] = 100  # the norms and the smaller adapters, as at full size
    job = dataclasses.replace(job, zero=job.zero | zero, lora_rank=min(job.lora_rank, 1))
    model = build_model(job, SHAPE, "cpu")
    if system == "unsharded":
        return Trainer(model, torch.Tensor.backward, model.zero_grad)
    if system.startswith("fsdp2"):
        return with_fsdp2(job, model, "cpu", kept=system == "fsdp2-kept")
    importlib.import_module("deepspeed")  # before the fixes, which it imports
    for file, constant in _BYTE_CONSTANTS.items():
        constants = vars(importlib.import_module(f"deepspeed_overlay.fixes.{file}"))
        constants[constant] = job.dtype.itemsize // 2 * constants[constant] // NARROWER**2
    return with_deepspeed(job, model, {"memory_budget": "100%"} if system == "overlay-kept" else {})
