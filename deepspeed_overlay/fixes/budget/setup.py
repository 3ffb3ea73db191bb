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
from ..common.torch_private import compiler_in_use
from ..diagnostics.first_steps import add_gauge, add_remedy, larger_budget
from .activations import Activations
from .late_changes import Modules
from .saved_tensors import ViewFinder
from .savings import OptimizerState
from .spending import Spending


def set_up_budget(engine: Any, optimizer: Any) -> None:
    """Call after the stage's own set-up."""
    if switched_off():
        return
    update = getattr(optimizer, "offloaded_update", None)
    state: OptimizerState | None = update and update.device_state
    if (setting := engine._config.zero_overlay.memory_budget) is None:
        _advise_a_budget(engine, state, lambda: any(map(_is_checkpointed, engine.module.modules())))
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
    view_finder_of: Callable[[Modules], ViewFinder | None] = hooks.view_finder_of if hooks else _finding_no_views
    # Stock's gathers would have to record their order anew whenever a recomputation came or went.
    if forward_communicates(engine) or (coordinator is not None and not hooks):
        view_finder_of = _always_recomputing
    activations = Activations(blocks_of(engine.module), budget, view_finder_of)
    engine._spending = Spending(engine.module, budget, activations, cache, state)
    add_gauge(engine, engine._spending.gigabytes_held)
    _advise_a_budget(engine, state, lambda: activations.blocks_kept < activations.blocks_run)


def _advise_a_budget(engine: Any, state: OptimizerState | None, recomputes: Callable[[], bool]) -> None:
    def would_help() -> bool:
        return not compiler_in_use() and (recomputes() or (state is not None and state.could_keep_more()))

    if not engine.pipeline_parallelism:
        add_remedy(engine, larger_budget(engine, None, would_help))


def _is_checkpointed(module: Any) -> bool:
    """Short of running it, only a model of transformers tells."""
    return any(vars(module).get(f"{kind}_checkpointing") is True for kind in ("gradient", "activation"))


def _finding_no_views(modules: Modules) -> ViewFinder:
    """ZeRO-1/2's weights stay in memory, so a view of one is kept like any other tensor."""
    return lambda tensor: None


def _always_recomputing(modules: Modules) -> None:
    return None


def begin_budgeted_forward(engine: Any, args: Any, kwargs: Any) -> None:
    """Call as the engine's forward begins, with its arguments."""
    if (spending := vars(engine).get("_spending")) is not None:
        spending.begin_forward(args, kwargs)


def begin_budgeted_backward(engine: Any) -> None:
    if (spending := vars(engine).get("_spending")) is not None:
        spending.begin_backward()


def end_budgeted_step(engine: Any) -> None:
    """Call when the optimizer has stepped."""
    if (spending := vars(engine).get("_spending")) is not None:
        spending.end_step(engine)


def release_budgeted_memory(engine: Any) -> None:
    """Call where the script asks for memory back."""
    if (spending := vars(engine).get("_spending")) is not None:
        spending.release()
