"""Turns the user's DeepSpeed config into one that runs here, and says what that changed."""

import contextlib
import copy
import json
from collections.abc import Iterator
from typing import Any

from ..fixes.common.config import read_overlay_config
from . import CompareError
from .job import STEPS, Machine

Config = dict[str, Any]

DEFAULT_CONFIG: Config = {"zero_optimization": {"stage": 3}}

_LEARNING_RATE = 5e-5
_MAX_ACCUMULATION = 4  # more would only make the run longer
_MAX_DERIVED_MICRO_BATCH = 4  # a train_batch_size meant for a cluster would not fit on a few ranks
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_BLOCKS = ("zero_optimization", "fp16", "bf16", "optimizer", "optimizer.params", "scheduler", "scheduler.params")
_CHOICES: dict[str, list[object]] = {
    "fp16.enabled": [True, False, "auto"],
    "bf16.enabled": [True, False, "auto"],
    "zero_optimization.stage": [0, 1, 2, 3],
}
_MONITORS = ("tensorboard", "wandb", "comet", "csv_monitor")
_ADAM_PARAMS = ("lr", "betas", "eps", "weight_decay", "amsgrad", "adam_w_mode")
_COMPILED_OPTIMIZERS = ("lamb", "lion")


def fit_config(
    original: Config,
    hidden_size: int,
    machine: Machine,
    ranks: int,
    micro_batch: int | None = None,
    accumulation: int | None = None,
    steps: int = STEPS,
) -> tuple[Config, list[str]]:
    """Returns the config to train with, and a note for each departure from ``original``."""
    config = copy.deepcopy(original)
    if "bfloat16" in config:  # the block's older name
        config.setdefault("bf16", config.pop("bfloat16"))
    _normalize(config)
    notes = [
        *_fit_batch(config, ranks, micro_batch, accumulation),
        *_resolve_auto(config, hidden_size, machine, steps),
        *_choose_optimizer(config, machine),
        *_drop_monitors(config),
    ]
    return config, notes


def offloads_optimizer(config: Config) -> bool:
    """To the CPU, by the present key or the deprecated one."""
    zero, offload = (_locate(config, f"zero_optimization.{path}")[0] for path in ("stage", "offload_optimizer.device"))
    return offload.get("device") == "cpu" or _unquoted(zero.get("cpu_offload")) is True


def _normalize(config: Config) -> None:
    """Checks what the comparison itself reads. DeepSpeed checks the rest."""
    for path in _BLOCKS:
        block, key = _locate(config, path)
        if not isinstance(block.get(key, {}), dict):
            raise CompareError(f"the config's {path} must be an object of settings, got {block[key]!r}")
    for path, choices in _CHOICES.items():
        block, key = _locate(config, path)
        if key in block:
            if (value := _unquoted(block[key])) not in choices:
                raise CompareError(f"the config's {path} must be one of {json.dumps(choices)}, got {block[key]!r}")
            block[key] = choices[choices.index(value)]
    try:
        read_overlay_config(config)
    except ValueError as error:
        raise CompareError(str(error)) from error


def _unquoted(value: Any) -> Any:
    """DeepSpeed takes "false" and "3" for what they spell."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value.lower())
    return value


def _locate(config: Config, path: str) -> tuple[Config, str]:
    """The block that holds the dotted ``path``, or an empty one, and the last key."""
    *parents, key = path.split(".")
    for parent in parents:
        config = config[parent] if isinstance(config.get(parent), dict) else {}
    return config, key


def _fit_batch(config: Config, ranks: int, asked_micro: int | None, asked_accumulation: int | None) -> Iterator[str]:
    """Keeps the micro-batch, which decides the memory. The total follows from it."""
    stated = [_count(config, key) for key in _BATCH_KEYS]
    total, micro, accumulation = stated
    per_rank = (total or ranks) // ranks
    micro = asked_micro or micro or min(max(per_rank // (accumulation or 1), 1), _MAX_DERIVED_MICRO_BATCH)
    accumulation = asked_accumulation or min(accumulation or max(per_rank // micro, 1), _MAX_ACCUMULATION)
    for key, before, after in zip(
        _BATCH_KEYS, stated, (ranks * micro * accumulation, micro, accumulation), strict=True
    ):
        config[key] = after
        if before not in (None, after):
            yield f"{key} is {after} in place of {before}, for a short run on {ranks} ranks"


def _count(config: Config, key: str) -> int | None:
    value = _unquoted(config.get(key))
    if value in (None, "auto"):
        return None
    if type(value) not in (int, float) or not value >= 1 or value % 1:
        raise CompareError(f'the config\'s {key} must be a positive whole number or "auto", got {value!r}')
    return int(value)


def _resolve_auto(config: Config, hidden_size: int, machine: Machine, steps: int) -> Iterator[str]:
    """Fills in what transformers' Trainer would. Any other "auto" is DeepSpeed's own."""
    fp16, bf16 = (config.get(name, {}).get("enabled") for name in ("fp16", "bf16"))
    use_bf16 = bf16 is True or (bf16 == "auto" and machine.has_bf16 and fp16 is not True)
    values = {
        "bf16.enabled": use_bf16,
        "fp16.enabled": machine.cards > 0 and not use_bf16,
        "gradient_clipping": 1.0,
        "optimizer.params.lr": _LEARNING_RATE,
        "optimizer.params.betas": [0.9, 0.999],
        "optimizer.params.eps": 1e-8,
        "optimizer.params.weight_decay": 0.0,
        "scheduler.params.warmup_min_lr": 0,
        "scheduler.params.warmup_max_lr": _LEARNING_RATE,
        "scheduler.params.warmup_num_steps": 2,
        "scheduler.params.total_num_steps": steps,
        "zero_optimization.reduce_bucket_size": hidden_size**2,
        "zero_optimization.stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "zero_optimization.stage3_param_persistence_threshold": 10 * hidden_size,
    }
    resolved = False
    for path, value in values.items():
        block, key = _locate(config, path)
        if block.get(key) == "auto":
            block[key], resolved = value, True
    if resolved:
        yield f'"auto" values are filled in as transformers\' Trainer would, for hidden size {hidden_size}'


def _choose_optimizer(config: Config, machine: Machine) -> Iterator[str]:
    """DeepSpeed's own Adam is compiled on first use. PyTorch's fused one isn't, and needs no temporaries either.

    An offloaded job keeps DeepSpeedCPUAdam, since its update is what the fixes change.
    """
    optimizer = config.setdefault("optimizer", {})
    name = optimizer.get("type")
    if name is None or (str(name).lower() in _COMPILED_OPTIMIZERS and not machine.cards):
        optimizer.update(type="AdamW", params={"lr": _LEARNING_RATE})
        if name is not None:
            yield f"AdamW stands in for {name}, which DeepSpeed would have to compile"
    if str(optimizer["type"]).lower() in ("adam", "adamw") and not offloads_optimizer(config):
        params = {key: value for key, value in optimizer.get("params", {}).items() if key in _ADAM_PARAMS}
        optimizer["params"] = {**params, "torch_adam": True, "fused": True}
    config["zero_allow_untested_optimizer"] = True


def _drop_monitors(config: Config) -> Iterator[str]:
    for name in _MONITORS:
        block = config.pop(name, None)
        if isinstance(block, dict) and block.get("enabled"):
            yield f"{name} is off, to keep this run out of your records"
