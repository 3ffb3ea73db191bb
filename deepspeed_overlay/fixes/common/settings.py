# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The ``DS_OVERLAY`` switch, and the notation of sizes. Python reads this as it starts, so it imports little."""

import math
import os
import re
from dataclasses import dataclass

BLOCK = "zero_overlay"
BUDGET_VARIABLE = "DS_OVERLAY_MEMORY_BUDGET"

_ON = ("", "1", "true", "on", "yes", "require")
_OFF = ("0", "false", "off", "no")
_SIZE = re.compile(r"(?P<number>\d+(\.\d*)?(e\+?\d+)?)\s*((?P<prefix>[kmgt])(?P<binary>i)?b|b)?")
_SMALL_NUMBER = re.compile(r"[1-9]\d{0,2}(\.0*)?")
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
    """A budget that is a share of a device's memory."""

    fraction: float


class TooSmall(ValueError):
    """A number of bytes that was surely meant in another unit."""


def parse_size(value: object) -> int | None:
    """In bytes. ``"auto"`` gives None."""
    text = str(value).strip().lower()
    if text == "auto":
        return None
    if _SMALL_NUMBER.fullmatch(text):
        raise TooSmall(f'is {value} bytes, which is too small to be meant. Write a unit, as in "{text}GB"')
    if match := _SIZE.fullmatch(text):
        power = " kmgt".index(match["prefix"] or " ")
        size = float(match["number"]) * (1024 if match["binary"] else 1000) ** power
        # A bare 0.5 is more likely a share of the device, or gigabytes, than half a byte.
        if math.isfinite(size) and (power or size.is_integer()):
            return round(size)
    raise ValueError(f'must be "auto" or a size in bytes such as 5e8 or "512MB", got {value!r}')


def parse_size_or_share(value: object) -> int | Share | None:
    share = _SHARE.fullmatch(str(value).strip())
    if share and 0 < float(share["percent"]) <= 100:
        return Share(float(share["percent"]) / 100)
    try:
        return parse_size(value)
    except TooSmall as error:
        text = str(value).strip()
        raise ValueError(f'{error}, or a share, as in "{text if float(text) <= 100 else 85}%"') from None
    except ValueError:
        raise ValueError(f'must be a size such as "70GB" or a share such as "90%", got {value!r}') from None
