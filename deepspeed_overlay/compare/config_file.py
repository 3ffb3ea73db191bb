"""Reads a DeepSpeed config from its own JSON or Hjson file, or from accelerate's file."""

from pathlib import Path
from typing import Any, NamedTuple

import hjson
import yaml

from . import CompareError, one_line

_MOST_BYTES = 10**6
# A model's config.json parses too, and DeepSpeed would ignore every key of it.
_TELLTALES = ("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "optimizer", "fp16", "bf16")


class Launch(NamedTuple):
    """The DeepSpeed config that a user's file describes, and its number of ranks if it gives one."""

    config: dict[str, Any]
    ranks: object = None  # as accelerate's file has them


def read_config(path: Path) -> dict[str, Any]:
    return read_launch(path).config


def read_launch(path: Path) -> Launch:
    settings = _read(path)
    if "distributed_type" in settings or "deepspeed_config" in settings:
        return Launch(_as_accelerate_would(settings, path), settings.get("num_processes"))
    return Launch(_deepspeeds_own(settings, path))


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise CompareError(f"can't read the config {path}: {error.strerror}") from error
    if len(data) > _MOST_BYTES:
        raise CompareError(f"the config {path} is past the limit of {_MOST_BYTES / 1e6:g} MB")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CompareError(f"the config {path} isn't saved as UTF-8, so a job couldn't read it either") from error
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    try:
        settings = yaml.safe_load(text) if is_yaml else hjson.loads(text, object_pairs_hook=_without_duplicates)
    except (ValueError, IndexError, RecursionError, yaml.YAMLError) as error:  # hjson runs off some unfinished files
        kind = "YAML" if is_yaml else "JSON or Hjson"
        raise CompareError(f"the config {path} is not valid {kind}: {one_line(error)}") from error
    if not isinstance(settings, dict) or not settings:
        raise CompareError(f"the config {path} holds no object of DeepSpeed settings")
    return settings


def _deepspeeds_own(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    if not any(key in settings for key in _TELLTALES):
        raise CompareError(f'the config {path} has no DeepSpeed setting such as "zero_optimization"')
    return settings


def _as_accelerate_would(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """Its keys fill in what a DeepSpeed file leaves to "auto". It finds that file from where it runs."""
    if (kind := settings.get("distributed_type", "DEEPSPEED")) != "DEEPSPEED":
        raise CompareError(f"the config {path} doesn't use DeepSpeed: its distributed_type is {kind}")
    if not isinstance(own := settings.get("deepspeed_config") or {}, dict):
        raise CompareError(f"the config {path} must have settings under deepspeed_config, got {own!r}")
    offloads = ("offload_optimizer", "offload_param")
    precision = settings.get("mixed_precision")
    stated = {
        "zero_optimization": {
            "stage": own.get("zero_stage", 2),
            **{name: {"device": own.get(f"{name}_device") or "none"} for name in offloads},
        },
        **{key: own[key] for key in ("gradient_accumulation_steps", "gradient_clipping") if key in own},
        **{name: {"enabled": precision == name} for name in ("fp16", "bf16") if precision is not None},
    }
    if (named := own.get("deepspeed_config_file")) in (None, "none"):
        return stated
    try:
        return _filled(_deepspeeds_own(_read(Path(str(named))), Path(str(named))), stated)
    except CompareError as error:
        raise CompareError(f"{path} names a deepspeed_config_file, but {error}") from error


def _filled(value: Any, stated: Any) -> Any:
    if isinstance(value, dict) and isinstance(stated, dict):
        return {key: _filled(inner, stated.get(key, "auto")) for key, inner in value.items()}
    return stated if value == "auto" else value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """DeepSpeed refuses a repeated key too."""
    block: dict[str, Any] = {}
    for key, value in pairs:
        if key in block:
            raise ValueError(f'the key "{key}" appears twice')
        block[key] = value
    return block
