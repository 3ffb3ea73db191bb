# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tells the user what an engine gains and loses."""

from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from .c10d import has_blocking_wait, is_switched_on
from .settings import BLOCK


def report(engine: Any, message: str) -> None:
    announce(f"ZeRO-{int(engine.zero_optimization_stage())} {message}")


def announce(message: str) -> None:
    """Whatever the level of DeepSpeed's logger."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"[Rank 0] {BLOCK}: {message}")


def report_lost_gains(engine: Any) -> None:
    if get_accelerator().device_name() == "cuda":
        for loss in lost_gains(torch.__version__, engine.zero_optimization_partition_weights()):
            report(engine, f"gains less, because {loss}")


def lost_gains(torch_version: str, gathers: bool) -> list[str]:
    release = tuple(map(int, torch_version.split(".")[:2]))
    losses = {
        "under TORCH_NCCL_BLOCKING_WAIT the host waits for each collective, so none overlaps": (
            has_blocking_wait() and not (2, 8) <= release < (2, 15)
        ),
        "under TORCH_NCCL_ENABLE_TIMING torch holds on to the weights and gradients that were released": (
            is_switched_on("TORCH_NCCL_ENABLE_TIMING") and release >= (2, 16)
        ),
        "torch's new NCCL backend launches a coalesced gather weight by weight, unlike TORCH_DIST_USE_NCCL2=0": (
            gathers and is_switched_on("TORCH_DIST_USE_NCCL2", default=release >= (2, 15)) and release >= (2, 14)
        ),
    }
    return [loss for loss, holds in losses.items() if holds]
