# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The ``zero_overlay`` block of the DeepSpeed config, and the ``DS_OVERLAY`` switch."""

import difflib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

BLOCK = "zero_overlay"

_ON = ("", "1", "true", "on", "yes")
_OFF = ("0", "false", "off", "no")
_SIZE = re.compile(r"(?P<number>\d+(\.\d*)?(e\+?\d+)?)\s*((?P<prefix>[kmgt])(?P<binary>i)?b|b)?")


def switched_off() -> bool:
    value = os.environ.get("DS_OVERLAY", "")
    spelling = value.strip().lower()
    if spelling not in _ON + _OFF:
        raise ValueError(f"DS_OVERLAY={value!r} is neither on ({', '.join(_ON[1:])}) nor off ({', '.join(_OFF)}).")
    return spelling in _OFF


@dataclass(frozen=True)
class OverlaySettings:
    """A switch per fix, and budgets in bytes. A budget of None is ``"auto"``."""

    reduce_ring: bool = True
    event_release: bool = True
    free_on_delete: bool = True
    reduce_budget: int | None = None
    prefetch_budget: int | None = None
    overlap_gather: bool = False

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "OverlaySettings":
        if switched_off():
            return cls(reduce_ring=False, event_release=False, free_on_delete=False)
        zero = config.get("zero_optimization")  # in the oldest configs, true or false
        if isinstance(zero, Mapping) and BLOCK in zero:
            raise ValueError(f'"{BLOCK}" belongs at the top level of the config, beside "zero_optimization"')
        block = config.get(BLOCK)
        if block is None:
            return cls()
        if not isinstance(block, Mapping):
            raise ValueError(f'"{BLOCK}" must be an object of settings, got {block!r}')
        parsers = {field.name: _parse_switch if field.type is bool else _parse_size for field in fields(cls)}
        values: dict[str, Any] = {}
        for key, value in block.items():
            if key not in parsers:
                guesses = difflib.get_close_matches(str(key), parsers, n=1)
                hint = f'Did you mean "{guesses[0]}"?' if guesses else f"The keys are {', '.join(parsers)}."
                raise ValueError(f"{BLOCK}.{key} is not a setting. {hint}")
            values[key] = parsers[key](key, value)
        return cls(**values)


def _parse_switch(key: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{BLOCK}.{key} must be true or false, got {value!r}")
    return value


def _parse_size(key: str, value: object) -> int | None:
    text = str(value).strip().lower()
    if text == "auto":
        return None
    if match := _SIZE.fullmatch(text):
        power = " kmgt".index(match["prefix"] or " ")
        size = float(match["number"]) * (1024 if match["binary"] else 1000) ** power
        # A bare 0.5 is more likely a share of the device, or gigabytes, than half a byte.
        if math.isfinite(size) and (power or size.is_integer()):
            return round(size)
    raise ValueError(f'{BLOCK}.{key} must be "auto" or a size in bytes such as 5e8 or "512MB", got {value!r}')
