# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gives an engine its ``memory_budget``, and passes the engine's calls on to it."""

from collections.abc import Callable
from typing import Any

from ..common.blocks import blocks_of
from ..common.coverage import forward_communicates, settings_in_the_way
from ..common.engine_log import report
from ..common.memory import bytes_allowed
from ..common.memory_budget import MemoryBudget
from ..common.settings import switched_off
from .activations import Activations
from .saved_tensors import Unpinner
from .spending import Spending


def set_up_budget(engine: Any, optimizer: Any) -> None:
    """Call after the stage's own set-up."""
    if (setting := engine._config.zero_overlay.memory_budget) is None or switched_off():
        return
    coordinator = getattr(getattr(optimizer, "parameter_offload", optimizer), "param_coordinator", None)
    hooks = getattr(coordinator, "module_hooks", None)
    if coordinator is None:
        has_the_fix = getattr(optimizer, "reducer", None) is not None
    else:  # on one rank ZeRO-3 keeps stock's gathers only because they cost nothing
        has_the_fix = hooks or (engine.dp_world_size == 1 and not any(settings_in_the_way(engine, "event_release")))
    if not has_the_fix or engine.pipeline_parallelism:
        report(engine, f"has no use for memory_budget {'in a pipeline' if has_the_fix else 'without its fix'}")
        return
    cache = hooks and hooks.phases.cache
    budget = cache.budget if cache else MemoryBudget(bytes_allowed(setting), trains=True)
    unpinner_of: Callable[[Any], Unpinner | None] = hooks.unpinner_of if hooks else _with_whole_weights
    if forward_communicates(engine) or (coordinator is not None and not hooks):  # stock's gathers follow a trace
        unpinner_of = _never
    engine._spending = Spending(budget, Activations(blocks_of(engine.module), budget, unpinner_of), cache)


def _with_whole_weights(block: Any) -> Unpinner:
    return _never


def _never(_: object) -> None:
    return None


def begin_budgeted_forward(engine: Any, args: Any, kwargs: Any) -> None:
    """Call as the engine's forward begins, with its arguments."""
    if (spending := vars(engine).get("_spending")) is not None:
        spending.begin_forward(args, kwargs)


def end_budgeted_step(engine: Any) -> None:
    """Call when the optimizer has stepped."""
    if (spending := vars(engine).get("_spending")) is not None:
        spending.end_step(engine)


def release_activations(engine: Any) -> None:
    """Call where the script asks for memory back."""
    if (spending := vars(engine).get("_spending")) is not None:
        spending.activations.release()
