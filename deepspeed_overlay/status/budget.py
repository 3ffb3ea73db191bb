"""Says which ``memory_budget`` a job would have, and where it comes from."""

import os
from collections.abc import Mapping
from typing import Any

from ..compare import CompareError
from ..fixes.common.config import read_overlay_config
from ..fixes.common.settings import BLOCK, BUDGET_VARIABLE, Share, switched_off


def check_settings(config: Mapping[str, Any]) -> None:
    """Raises for what would stop an engine, in our block of ``config`` or in the environment."""
    try:
        read_overlay_config(config)
    except ValueError as error:
        raise CompareError(str(error)) from error


def describe_budget(config: Mapping[str, Any] | None, why_unused: str | None) -> str:
    """``config`` has passed ``check_settings``, or is None if the user gave none."""
    if switched_off():
        return "none, since DS_OVERLAY switches it off"
    budget = read_overlay_config(config or {}).memory_budget
    is_in_config = "memory_budget" in ((config or {}).get(BLOCK) or {})
    variable = os.environ.get(BUDGET_VARIABLE, "").strip()
    if not (is_in_config or variable):
        return f"none from {BUDGET_VARIABLE}" + ("; a config may set one" if config is None else " or the config")
    source = f"{BLOCK}.memory_budget in the config" if is_in_config else BUDGET_VARIABLE
    text = f"{_in_words(budget)}, from {source}"
    if is_in_config and variable:
        text += f", which takes precedence over {BUDGET_VARIABLE}={variable}"
    elif config is None:
        text += ", unless the config sets one"
    return f"{text}. It is unused, because {why_unused}" if why_unused and budget is not None else text


def _in_words(budget: int | Share | None) -> str:
    if isinstance(budget, Share):
        return f"{100 * budget.fraction:g}% of each device"
    return "none" if budget is None else f"{budget / 1e9:.4g} GB for each device"
