# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Chooses between a fix and stock behaviour for one engine, and tells the user what is gained and lost."""

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from .settings import BLOCK, switched_off

Obstacles = Iterable[str]
"""What stands in a fix's way, from a caller that knows more about this build of DeepSpeed."""


def fix_applies(engine: Any, fix: str, obstacles: Mapping[str, object], more_obstacles: Obstacles = ()) -> bool:
    """Whether ``fix`` is switched on and none of ``obstacles`` (description -> whether it holds) stands in its way."""
    if switched_off():
        return False
    accelerator = get_accelerator().device_name()
    obstacles = {
        f"{BLOCK}.{fix}=false": not getattr(engine._config.zero_overlay, fix),
        f"the {accelerator} accelerator": accelerator not in ("cuda", "cpu"),
        "DeepCompile": engine.is_deepcompile_enabled(),
        "ZenFlow": engine.zenflow,
        **obstacles,
    }
    reason = next(itertools.chain(filter(obstacles.__getitem__, obstacles), more_obstacles), None)
    if reason:
        report(engine, f"{fix} is off, and DeepSpeed keeps its stock behaviour, because of {reason}")
    return reason is None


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
    blocks = _is_on("TORCH_NCCL_BLOCKING_WAIT") or _is_on("NCCL_BLOCKING_WAIT")
    losses = {
        "under TORCH_NCCL_BLOCKING_WAIT the host waits for each collective, so none overlaps": (
            blocks and not (2, 8) <= release < (2, 15)
        ),
        "under TORCH_NCCL_ENABLE_TIMING torch holds on to the weights and gradients that were released": (
            _is_on("TORCH_NCCL_ENABLE_TIMING") and release >= (2, 16)
        ),
        "torch's new NCCL backend launches a coalesced gather weight by weight, unlike TORCH_DIST_USE_NCCL2=0": (
            gathers and _is_on("TORCH_DIST_USE_NCCL2", default=release >= (2, 15)) and release >= (2, 14)
        ),
    }
    return [loss for loss, holds in losses.items() if holds]


def _is_on(variable: str, default: bool = False) -> bool:
    return os.environ.get(variable, str(default)).lower() in ("1", "y", "yes", "t", "true")
