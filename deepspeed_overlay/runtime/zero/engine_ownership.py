# SPDX-License-Identifier: Apache-2.0
"""Lets an engine be freed when its last reference goes.

Note [Who owns an engine]
    The user's references to the engine, its optimizer and its model do. Weights and autograd graphs never do: autograd
    holds them from C++, where the garbage collector can't see a cycle, and a loss outlives its model. So a kept model
    or optimizer keeps everything working, and once all three are gone the collector takes the rest.
"""

import types
import weakref
from collections.abc import Iterable
from typing import Any

from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from .overlay_report import fix_applies
from .stock_marks import replace_stock_marks
from .weak_links import Tether, weakly_bound

_LINKS_FROM_WEIGHTS = ("_z3_optimizer", "_zero_optimizer", "ds_z3_leaf_module")
_METHODS_OF_WEIGHTS = (
    "get_full_hp_param",
    "get_full_hp_grad",
    "set_full_hp_param",
    "set_full_hp_grad",
    "load_hp_checkpoint_state",
)

_engines: weakref.WeakSet[Any] = weakref.WeakSet()


def attach_ownership(engine: Any) -> None:
    """See Note [Who owns an engine]."""
    if not fix_applies(engine, "free_on_delete", {}):
        return
    _engines.add(engine)
    optimizer = engine.optimizer
    for handle in getattr(optimizer, "_grad_acc_hooks", ()):
        hooks = handle.hooks_dict_ref()
        hooks[handle.id] = Tether(optimizer, hooks[handle.id])
    for param in engine.module.parameters():
        for name in _LINKS_FROM_WEIGHTS:
            target = getattr(param, name, None)
            if target is not None and not isinstance(target, weakref.ProxyTypes):
                setattr(param, name, weakref.proxy(target))
        for name in _METHODS_OF_WEIGHTS:
            if isinstance(method := getattr(param, name, None), types.MethodType):
                setattr(param, name, weakly_bound(method))
    offload = getattr(optimizer, "parameter_offload", optimizer)
    if isinstance(offload, DeepSpeedZeRoOffload):
        replace_stock_marks(offload)


def tether_output_hooks(engine: Any, manager: Any) -> None:
    """``manager`` runs the engine's hooks on the outputs of one forward."""
    if engine in _engines:
        manager.preprocess_once_fn = Tether(engine, manager.preprocess_once_fn)
        manager.preprocess_per_tensor_fn = Tether(engine, manager.preprocess_per_tensor_fn)


def retire_predecessors(engine: Any, client_optimizer: Any, model_parameters: Iterable[Any] | None) -> None:
    """Destroy the engines whose hooks would clash with those of ``engine``. One that trains other weights stays."""
    if not engine._config.zero_overlay.free_on_delete:
        return
    groups = getattr(client_optimizer, "param_groups", model_parameters) or ()
    trained = [param for group in groups for param in _params_in(group)]
    hook_dicts = {id(hooks) for param in trained if (hooks := getattr(param, "_post_accumulate_grad_hooks", None))}
    for old in list(_engines):
        if _is_destroyed(old):
            continue
        handles = getattr(old.optimizer, "_grad_acc_hooks", ())
        gathers_this_model = old.module is engine.module and old.zero_optimization_partition_weights()
        if gathers_this_model or any(id(handle.hooks_dict_ref()) in hook_dicts for handle in handles):
            old.destroy()


def begin_destroy(engine: Any) -> bool:
    """Returns False if it has been done: by now the weights may belong to another engine."""
    if engine not in _engines:
        return True
    if _is_destroyed(engine):
        return False
    for param in engine.module.parameters():
        for name in _LINKS_FROM_WEIGHTS[:2]:  # DeepSpeed knows its own by identity, which a proxy doesn't have
            if _stands_for(getattr(param, name, None), engine.optimizer):
                setattr(param, name, engine.optimizer)
    return True


def _stands_for(link: Any, optimizer: Any) -> bool:
    return any(link is proxy for proxy in weakref.getweakrefs(optimizer))


def _is_destroyed(engine: Any) -> bool:
    return bool(vars(engine).get("_destroyed"))


def _params_in(group: Any) -> list[Any]:
    """A generator is left alone: the optimizer has yet to read it."""
    params = group["params"] if isinstance(group, dict) else group
    return list(params) if isinstance(params, list | tuple) else [params]
