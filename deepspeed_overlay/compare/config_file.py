"""Reads a DeepSpeed config from its own JSON or Hjson file, or from accelerate's, LLaMA-Factory's or Axolotl's."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import hjson
import yaml

from ..fixes.common.settings import BLOCK
from . import CompareError, one_line

_MOST_BYTES = 10**6
# A model's config.json parses too, and DeepSpeed would ignore every key of it.
_TELLTALES = ("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "optimizer", "fp16", "bf16")
_TELLTALES_OF_A_STACK = ("deepspeed", "model_name_or_path", "base_model")


class _Loader(yaml.SafeLoader):
    """Reads 5e8 as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+(\.\d*)?[eE][-+]?\d+$"), list("0123456789"))


class Launch(NamedTuple):
    """The DeepSpeed config that a user's file describes, and its number of ranks if it gives one."""

    config: dict[str, Any]
    ranks: int | None = None


def read_config(path: Path) -> dict[str, Any]:
    return read_launch(path).config


def read_launch(path: Path) -> Launch:
    settings = _read(path)
    if "distributed_type" in settings or "deepspeed_config" in settings:
        ranks = str(settings.get("num_processes"))
        return Launch(_as_accelerate_would(settings, path), (ranks.isdecimal() and int(ranks)) or None)
    if _is_a_stacks(settings):
        return Launch(_as_a_stack_would(settings, path))
    return Launch(_deepspeeds_own(settings, f"the config {path}"))


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise CompareError(f"can't read the config {path}: {error.strerror}") from error
    except (ValueError, RuntimeError) as error:  # a NUL in the name, or the home folder of an unknown user
        raise CompareError(f"can't read the config {str(path)!r}: {one_line(error)}") from error
    if len(data) > _MOST_BYTES:
        raise CompareError(f"the config {path} is past the limit of {_MOST_BYTES / 1e6:g} MB")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CompareError(f"the config {path} isn't saved as UTF-8, so a job couldn't read it either") from error
    return _parse(text, f"the config {path}", is_yaml=path.suffix.lower() in (".yaml", ".yml"))


def _parse(text: str, subject: str, is_yaml: bool = False) -> dict[str, Any]:
    try:
        settings = yaml.load(text, _Loader) if is_yaml else hjson.loads(text, object_pairs_hook=_without_duplicates)
    except (ValueError, IndexError, RecursionError, yaml.YAMLError) as error:  # hjson runs off some unfinished files
        kind = "YAML" if is_yaml else "JSON or Hjson"
        raise CompareError(f"{subject} is not valid {kind}: {one_line(error)}") from error
    if not isinstance(settings, dict) or not settings:
        raise CompareError(f"{subject} holds no object of DeepSpeed settings")
    return settings


def _deepspeeds_own(settings: dict[str, Any], subject: str) -> dict[str, Any]:
    if _is_a_stacks(settings) or not any(key in settings for key in _TELLTALES):
        raise CompareError(f'{subject} has no DeepSpeed setting such as "zero_optimization"')
    return settings


def _is_a_stacks(settings: dict[str, Any]) -> bool:
    """LLaMA-Factory's and Axolotl's files share some keys with DeepSpeed's, such as bf16."""
    return "zero_optimization" not in settings and any(key in settings for key in _TELLTALES_OF_A_STACK)


def _as_a_stack_would(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """The deepspeed key holds a config, or names a file from the current folder. The other keys fill in "auto"."""
    if not (given := settings.get("deepspeed")):
        raise CompareError(
            f'the config {path} names no DeepSpeed config under "deepspeed". If the command line or accelerate '
            "gives the job one, pass that file"
        )
    if BLOCK in settings:
        raise CompareError(f'"{BLOCK}" does nothing at the top of {path}. It belongs in the config under "deepspeed"')
    subject = f'"deepspeed" in {path}'
    if isinstance(given, dict):
        config = _deepspeeds_own(given, subject)
    elif not isinstance(given, str):
        raise CompareError(f"{subject} must be a file's name or an object of settings, got {given!r}")
    elif given.lstrip().startswith("{"):
        config = _deepspeeds_own(_parse(given, subject), subject)
    else:
        config = _named_file(given, f'{path} names a file under "deepspeed"')
    return dict(_filled(config, _stated_by_a_stack(settings)))


def _stated_by_a_stack(settings: dict[str, Any]) -> dict[str, Any]:
    fp16 = settings.get("fp16") is True
    bf16 = settings.get("bf16", "auto" if "base_model" in settings else False)  # only Axolotl chooses by itself
    stated = {
        "fp16": {"enabled": fp16},
        "bf16": {"enabled": not fp16 and (bf16 or False)},
        "train_micro_batch_size_per_gpu": settings.get(
            "per_device_train_batch_size", settings.get("micro_batch_size")
        ),
        "gradient_accumulation_steps": settings.get("gradient_accumulation_steps"),
        "gradient_clipping": settings.get("max_grad_norm"),
    }
    return {key: value for key, value in stated.items() if value is not None}


def _named_file(name: str, context: str) -> dict[str, Any]:
    path = Path(name)
    try:
        return _deepspeeds_own(_read(path), f"the config {path}")
    except CompareError as error:
        is_missing = isinstance(error.__cause__, FileNotFoundError) and not name.startswith(("/", "~"))
        hint = ". It is looked for from the current folder, as the job would" * is_missing
        raise CompareError(f"{context}, but {error}{hint}") from error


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
    return dict(_filled(_named_file(str(named), f"{path} names a deepspeed_config_file"), stated))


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
