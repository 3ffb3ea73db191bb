# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The ``zero_overlay`` block of the DeepSpeed config, and the ``DS_OVERLAY`` switch."""

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

BLOCK = "zero_overlay"
BUDGET_VARIABLE = "DS_OVERLAY_MEMORY_BUDGET"

_ON = ("", "1", "true", "on", "yes", "require")
_OFF = ("0", "false", "off", "no")
_SIZE = re.compile(r"(?P<number>\d+(\.\d*)?(e\+?\d+)?)\s*((?P<prefix>[kmgt])(?P<binary>i)?b|b)?")
_SHARE = re.compile(r"(?P<percent>\d+(\.\d*)?)\s*%")


def switched_off() -> bool:
    value = os.environ.get("DS_OVERLAY", "")
    spelling = value.strip().lower()
    if spelling not in _ON + _OFF:
        raise ValueError(f"DS_OVERLAY={value!r} is neither on ({', '.join(_ON[1:])}) nor off ({', '.join(_OFF)}).")
    return spelling in _OFF


def required() -> bool:
    """Whether falling back to stock is an error."""
    return os.environ.get("DS_OVERLAY", "").strip().lower() == "require"


@dataclass(frozen=True)
class Share:
    """Of a device's memory."""

    fraction: float


@dataclass(frozen=True)
class OverlaySettings:
    """A switch per fix, and budgets in bytes. A budget of None is ``"auto"``."""

    reduce_ring: bool = True
    event_release: bool = True
    free_on_delete: bool = True
    reduce_budget: int | None = None
    prefetch_budget: int | None = None
    overlap_gather: bool = False
    memory_budget: int | Share | None = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "OverlaySettings":
        if switched_off():
            return cls(reduce_ring=False, event_release=False, free_on_delete=False)
        zero = config.get("zero_optimization")  # in the oldest configs, true or false
        if isinstance(zero, Mapping) and BLOCK in zero:
            raise ValueError(f'"{BLOCK}" belongs at the top level of the config, beside "zero_optimization"')
        block = config.get(BLOCK)
        if block is None:
            block = {}
        if not isinstance(block, Mapping):
            raise ValueError(f'"{BLOCK}" must be an object of settings, got {block!r}')
        parsers: dict[str, Callable[[str, object], Any]]
        parsers = {field.name: _parse_switch if field.type is bool else _parse_size for field in fields(cls)}
        parsers["memory_budget"] = parse_size_or_share
        values: dict[str, Any] = {}
        if "memory_budget" not in block and (budget := os.environ.get(BUDGET_VARIABLE, "").strip()):
            values["memory_budget"] = parse_size_or_share(BUDGET_VARIABLE, budget)
        for key, value in block.items():
            if key not in parsers:
                guesses = difflib.get_close_matches(str(key), parsers, n=1)
                hint = f'Did you mean "{guesses[0]}"?' if guesses else f"The keys are {', '.join(parsers)}."
                raise ValueError(f"{BLOCK}.{key} is not a setting. {hint}")
            values[key] = parsers[key](f"{BLOCK}.{key}", value)
        return cls(**values)


def _parse_switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, got {value!r}")
    return value


def _parse_size(name: str, value: object) -> int | None:
    text = str(value).strip().lower()
    if text == "auto":
        return None
    if match := _SIZE.fullmatch(text):
        power = " kmgt".index(match["prefix"] or " ")
        size = float(match["number"]) * (1024 if match["binary"] else 1000) ** power
        # A bare 0.5 is more likely a share of the device, or gigabytes, than half a byte.
        if math.isfinite(size) and (power or size.is_integer()):
            return round(size)
    raise ValueError(f'{name} must be "auto" or a size in bytes such as 5e8 or "512MB", got {value!r}')


def parse_size_or_share(name: str, value: object) -> int | Share | None:
    share = _SHARE.fullmatch(str(value).strip())
    if share and 0 < float(share["percent"]) <= 100:
        return Share(float(share["percent"]) / 100)
    try:
        return _parse_size(name, value)
    except ValueError:
        raise ValueError(f'{name} must be a size such as "70GB" or a share such as "90%", got {value!r}') from None
