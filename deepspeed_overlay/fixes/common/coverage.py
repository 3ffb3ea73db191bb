# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Chooses between a fix and stock behaviour for one engine."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from .engine_log import report
from .settings import BLOCK, required, switched_off

Obstacles = Iterable[str]
"""What stands in a fix's way, from a caller that knows more about this build of DeepSpeed."""

NO_STAGE = "a config with no ZeRO stage from 1 to 3"
ONE_RANK = "a world size of 1 with no parameter offload, where there is nothing to gather"


def fix_applies(engine: Any, fix: str, obstacles: Mapping[str, object], more_obstacles: Obstacles = ()) -> bool:
    """``obstacles`` (description -> whether it holds) are those that the config alone doesn't show."""
    if switched_off():
        return False
    own = filter(obstacles.__getitem__, obstacles)
    if reason := next(itertools.chain(settings_in_the_way(engine, fix), own, more_obstacles), None):
        fall_back(engine, fix, f"of {reason}")
    return reason is None


def fall_back(engine: Any, fix: str, because: str) -> None:
    if required():
        raise RuntimeError(f"{BLOCK}: DS_OVERLAY=require, but {fix} would be off because {because}.")
    report(engine, f"{fix} is off, and DeepSpeed keeps its stock behaviour, because {because}")


def check_coverage(engine: Any) -> None:
    """For a finished engine that trains through an optimizer which no fix was offered."""
    if engine.basic_optimizer is None:
        return
    if not engine.zero_optimization():
        if required():
            fall_back(engine, "every fix to ZeRO", f"of {NO_STAGE}")
    elif (name := type(engine.optimizer).__name__) == "BF16_Optimizer":
        fix_applies(engine, "reduce_ring", {name: True})


def settings_in_the_way(engine: Any, fix: str) -> Iterator[str]:
    """It reads only the engine's config and whether it trains, so it can be asked before there is a job."""
    accelerator = get_accelerator().device_name()
    obstacles = {
        f"{BLOCK}.{fix}=false": not getattr(engine._config.zero_overlay, fix),
        f"the {accelerator} accelerator": accelerator not in ("cuda", "cpu"),
        "DeepCompile": engine.is_deepcompile_enabled(),
        "ZenFlow": engine.zenflow,
        **_OWN_OBSTACLES[fix](engine),
    }
    return filter(obstacles.__getitem__, obstacles)


def offloads_weights(engine: Any) -> bool:
    return getattr(engine._config.zero_config.offload_param, "device", "none") != "none"


def overlap_setting(engine: Any) -> bool | None:
    """``overlap_comm``, or None if the user has left it to the default."""
    zero = engine._config._param_dict.get("zero_optimization")
    is_unset = not isinstance(zero, Mapping) or zero.get("overlap_comm") in (None, "auto")
    return None if is_unset else bool(engine.zero_overlap_comm())


def forward_communicates(engine: Any) -> bool:
    """NCCL can deadlock when two communicators are busy at once, and the ranks' devices start them in other orders."""
    if engine.has_moe_layers or engine.mpu is not None or engine.sequence_parallel_size > 1:
        return True
    return any(isinstance(module, torch.nn.SyncBatchNorm) for module in engine.module.modules())


def _to_reduce_ring(engine: Any) -> dict[str, object]:
    has_wide_sums = engine.get_data_types() == (torch.bfloat16, torch.float32)
    return {
        "AutoTP": engine.autotp_size() > 1,
        "grad_accum_dtype=fp32 with bf16 at stage 1": (
            has_wide_sums and engine.zero_optimization_stage() == 1 and not engine.zero_cpu_offload()
        ),
    }


def _to_event_release(engine: Any) -> dict[str, object]:
    zero, trains = engine._config.zero_config, engine.basic_optimizer is not None
    weights_on, optimizer_on = (getattr(to, "device", "none") for to in (zero.offload_param, zero.offload_optimizer))
    return {
        "SuperOffload": trains and getattr(zero.offload_optimizer, "super_offload", False),
        "Reflow": trains and getattr(zero, "reflow", None) is not None,
        "MiCS": trains and getattr(zero, "mics_shard_size", 0) > 0,
        "NVMe offload": weights_on == "nvme" or (trains and optimizer_on == "nvme"),
        "hpZ with parameter offload": weights_on != "none" and zero.zero_hpz_partition_size > 1,
        "quantized weights": zero.zero_quantized_weights or zero.zero_quantized_nontrainable_weights,
        "quantized gradients": zero.zero_quantized_gradients,
        "stage3_use_all_reduce_for_fetch_params": zero.use_all_reduce_for_fetch_params,
        "reduce_scatter=false": trains and not zero.reduce_scatter,
        "expert parallelism": _has_auto_ep(engine),
    }


def _to_free_on_delete(engine: Any) -> dict[str, object]:
    """``destroy()`` runs when the engine is collected, and for these it has a collective."""
    writer = getattr(engine._config, "checkpoint_config", {}).get("writer") or {}
    return {"a decoupled checkpoint writer": writer.get("decoupled"), "AutoEP": _has_auto_ep(engine)}


def _has_auto_ep(engine: Any) -> bool:
    return bool(getattr(getattr(engine._config, "expert_parallel_config", None), "enabled", False))


_OWN_OBSTACLES = {
    "reduce_ring": _to_reduce_ring,
    "event_release": _to_event_release,
    "free_on_delete": _to_free_on_delete,
}
