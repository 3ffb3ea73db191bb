"""The jobs on a CPU, as rank 0 with emulated peers.

They keep their depth but are many times narrower, with every size scaled to match. So the kernels take next to no
time, and the calls are those of the full model.
"""

import dataclasses
import importlib
import os
from typing import Any

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

import torch

from deepspeed_overlay.activation import tree_has

from .cpu import DEFAULT_SIZES
from .jobs import SHAPES, Job
from .peers import join_emulated_world
from .rivals import with_fsdp2
from .systems import Trainer, build_model, with_deepspeed

NARROWER = 64
_BYTE_CONSTANTS = (
    "common.collectives._COALESCED_BYTES_PER_RANK",
    "zero12.buckets._LATENCY_BYTES_PER_RANK",
    "zero12.buckets._WORTH_ALIGNING_BYTES",
    "zero12.by_node_sender._LATENCY_BYTES_PER_NODE",
    "zero12.setup._BUCKET_BYTES",
    "zero3.sizes._BATCH_BYTES_PER_RANK",
)


def names_in_the_fixes(module: str) -> dict[str, Any]:
    """The globals of one of their modules, in a patched DeepSpeed or else in the overlay."""
    package = "deepspeed.runtime.zero" if tree_has(module) else "deepspeed_overlay"
    return vars(importlib.import_module(f"{package}.fixes.{module}"))


def narrow_shape(narrower: int = NARROWER) -> dict[str, Any]:
    widths = ("hidden_size", "intermediate_size", "vocab_size")
    return SHAPES["7b"] | {key: SHAPES["7b"][key] // narrower for key in widths}


def narrow_trainer(
    job: Job, system: str, narrower: int = NARROWER, ranks: int = 8, collectives: str = "flat"
) -> Trainer:
    """Once in a process. The sizes in bytes are scaled from those of bf16."""
    os.environ["DS_OVERLAY"] = "0" if system == "stock" else "1"
    torch.set_num_threads(1)
    join_emulated_world(ranks)
    zero = {key: int(size / narrower**2) for key, size in DEFAULT_SIZES.items()}
    zero["stage3_param_persistence_threshold"] = (
        6400 // narrower
    )  # the norms and the smaller adapters, as at full size
    job = dataclasses.replace(job, zero=job.zero | zero, lora_rank=min(job.lora_rank, 1))
    model = build_model(job, narrow_shape(narrower), "cpu")
    if system == "unsharded":
        return Trainer(model, torch.Tensor.backward, model.zero_grad)
    if system.startswith("fsdp2"):
        return with_fsdp2(job, model, "cpu", kept=system == "fsdp2-kept")
    importlib.import_module("deepspeed")  # before the fixes, which it imports
    for file, _, constant in (name.rpartition(".") for name in _BYTE_CONSTANTS):
        constants = names_in_the_fixes(file)
        constants[constant] = job.dtype.itemsize // 2 * constants[constant] // narrower**2
    budget = {"memory_budget": "100%"} if system == "overlay-kept" else {}
    return with_deepspeed(job, model, {"collectives": collectives, **budget})
