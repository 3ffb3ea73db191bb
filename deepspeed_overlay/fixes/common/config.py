# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The ``zero_overlay`` block of the DeepSpeed config."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, StrictBool, ValidationError

from .settings import BLOCK, BUDGET_VARIABLE, Share, parse_size, parse_size_or_share, switched_off

_MISTAKEN_NAME = re.compile(r"(ds|deepspeed)[_-]overlay|zero-overlay")
_Size = Annotated[int | None, BeforeValidator(parse_size)]


class OverlayConfig(BaseModel):
    """The user's settings: a switch for each fix, and budgets in bytes. A budget of None is ``"auto"``."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    reduce_ring: StrictBool = True
    event_release: StrictBool = True
    free_on_delete: StrictBool = True
    reduce_budget: _Size = None
    prefetch_budget: _Size = None
    collectives: Literal["auto", "flat", "by_node"] = "auto"
    memory_budget: Annotated[int | Share | None, BeforeValidator(parse_size_or_share)] = None


def read_overlay_config(config: Mapping[str, Any]) -> OverlayConfig:
    """``config`` is the whole DeepSpeed config. Raises a ValueError that names any bad key or value."""
    if switched_off():
        return OverlayConfig(reduce_ring=False, event_release=False, free_on_delete=False)
    zero = config.get("zero_optimization")  # in the oldest configs, true or false
    if isinstance(zero, Mapping) and BLOCK in zero:
        raise ValueError(f'"{BLOCK}" belongs at the top level of the config, beside "zero_optimization"')
    for name in filter(_MISTAKEN_NAME.fullmatch, map(str, config)):  # DeepSpeed would ignore the block
        raise ValueError(f'the config\'s block "{name}" must be named "{BLOCK}"')
    block = {} if config.get(BLOCK) is None else config[BLOCK]
    if not isinstance(block, Mapping):
        raise ValueError(f'"{BLOCK}" must be an object of settings, got {block!r}')
    budget = os.environ.get(BUDGET_VARIABLE, "").strip() or "auto"
    try:
        return OverlayConfig.model_validate({"memory_budget": budget, **block})
    except ValidationError as error:
        problem = error.errors()[0]
        name = f"{BLOCK}.{problem['loc'][0]}" if problem["loc"][0] in block else BUDGET_VARIABLE
        raise ValueError(f"{name} {_in_plain_words(problem)}") from None


def _in_plain_words(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    if problem["type"] == "bool_type":
        return f"must be true or false, got {problem['input']!r}"
    if problem["type"] == "literal_error":
        return f"must be {problem['ctx']['expected']}, got {problem['input']!r}"
    keys = list(OverlayConfig.model_fields)
    guesses = difflib.get_close_matches(str(problem["loc"][0]), keys, n=1)
    return "is not a setting. " + (f'Did you mean "{guesses[0]}"?' if guesses else f"The keys are {', '.join(keys)}.")
