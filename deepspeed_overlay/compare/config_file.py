"""Reads a DeepSpeed config from a JSON or Hjson file."""

import json
from pathlib import Path
from typing import Any

import hjson

from . import CompareError, one_line

# An accelerate YAML file or a model's config.json parses too, and DeepSpeed would ignore every key of it.
_TELLTALES = ("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "optimizer", "fp16", "bf16")


def read_config(path: Path) -> dict[str, Any]:
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise CompareError(f"can't read the config {path}: {error.strerror}") from error
    # Only a comment or a path could hold text that isn't ASCII, so an unknown code page is no reason to stop.
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        config = hjson.loads(text, object_pairs_hook=_without_duplicates)
    except (ValueError, IndexError) as error:  # hjson runs off the end of some unfinished files
        raise CompareError(f"the config {path} is not valid JSON or Hjson: {one_line(error)}") from error
    if not isinstance(config, dict) or not config:
        raise CompareError(f"the config {path} holds no object of DeepSpeed settings")
    if not any(key in config for key in _TELLTALES):
        raise CompareError(f'the config {path} has no DeepSpeed setting such as "zero_optimization"')
    return config


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """DeepSpeed refuses a repeated key too."""
    block: dict[str, Any] = {}
    for key, value in pairs:
        if key in block:
            raise ValueError(f'the key "{key}" appears twice')
        block[key] = value
    return block
