# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets an engine be freed when its last reference goes.

Note [Who owns an engine]
    The user's references to the engine, its optimizer and any part of its model do. Weights and autograd graphs never
    do: autograd holds them from C++, where the garbage collector can't see a cycle, and a loss outlives its model. So
    a kept model or optimizer keeps everything working, and once all three are gone the collector takes the rest.
    A model owns only the newest ZeRO-1/2 engine that trains any one of its weights.
"""

import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from ..common.coverage import fix_applies
from ..common.engine_log import report
from .stock_marks import remove_stock_marks, replace_stock_marks, tether_leaf_hooks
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
_yet_to_train: weakref.WeakSet[Any] = weakref.WeakSet()


class _Owners(list[Any]):
    """The engines that a module keeps alive. A copy of the module keeps none."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, ()


def attach_ownership(engine: Any) -> bool:
    """Returns whether the fix applies. See Note [Who owns an engine]."""
    has_auto_ep = any(type(module).__name__ == "AutoEPMoELayer" for module in engine.module.modules())
    if not fix_applies(engine, "free_on_delete", {"AutoEP": has_auto_ep}):  # a model may come with them
        return False
    engine._owned_by_its_model = True
    _engines.add(engine)
    _yet_to_train.add(engine)
    optimizer = engine.optimizer
    for handle in getattr(optimizer, "_grad_acc_hooks", ()):
        hooks = handle.hooks_dict_ref()
        hooks[handle.id] = Tether(optimizer, hooks[handle.id])
    if engine.zero_optimization():
        trained = set(map(id, _mapped_params(optimizer)))
        for old in _others(engine):
            if not trained.isdisjoint(map(id, _mapped_params(getattr(old, "optimizer", None)))):
                _disown(old)
                _tether_forward_hooks(old)
        for module in engine.module.modules():
            vars(module)["_ds_owners"] = _Owners([*vars(module).get("_ds_owners", ()), engine])
    for param in _mapped_params(optimizer):
        param._hp_mapping_owner = weakref.ref(engine)
    for param in engine.module.parameters():
        for name in _LINKS_FROM_WEIGHTS:
            target = getattr(param, name, None)
            if target is not None and not isinstance(target, weakref.ProxyTypes):
                setattr(param, name, weakref.proxy(target))
        for name in _METHODS_OF_WEIGHTS:
            if isinstance(method := getattr(param, name, None), types.MethodType):
                setattr(param, name, weakly_bound(method))
    if offload := _offload_of(engine):
        replace_stock_marks(offload)
        tether_leaf_hooks(optimizer)
    return True


def tether_output_hooks(engine: Any, manager: Any) -> None:
    """``manager`` runs the engine's hooks on the outputs of one forward."""
    if engine in _engines:
        manager.preprocess_once_fn = Tether(engine, manager.preprocess_once_fn)
        manager.preprocess_per_tensor_fn = Tether(engine, manager.preprocess_per_tensor_fn)


def retire_zero3_predecessors(engine: Any) -> None:
    """A ZeRO-3 optimizer can't be built over the hooks of an earlier engine for the same model."""
    if engine._config.zero_overlay.free_on_delete and engine.zero_optimization_partition_weights():
        for old in _others(engine):
            if _offload_of(old) and getattr(old, "module", None) is engine.module:
                _retire(engine, old)


def retire_rivals(engine: Any) -> None:
    """Before an engine's first backward, destroy those whose hooks would reduce the same gradients.

    Until then both may be in use. A ZeRO-1 engine without overlap reduces nothing in its hooks, and stays.
    """
    if vars(engine).get("_was_replaced"):
        _refuse_to_train()
    if engine not in _yet_to_train:
        return
    _yet_to_train.discard(engine)
    trained = _hooked(engine) or set(map(id, engine.module.parameters()))
    for old in _others(engine):
        if (old.zero_optimization_partition_gradients() or old.zero_overlap_comm()) and trained & _hooked(old):
            _retire(engine, old)


def destroy_once(engine: Any, destroy: Callable[[], None]) -> None:
    """Run DeepSpeed's ``destroy``, sparing whatever belongs to a later engine by now."""
    if not vars(engine).get("_owned_by_its_model"):  # a collection empties the weak set before it finalizes
        destroy()
        return
    if _is_destroyed(engine):
        return
    optimizer, model = getattr(engine, "optimizer", None), getattr(engine, "module", None)
    _disown(engine)
    for param in model.parameters() if model is not None else ():
        for name in _LINKS_FROM_WEIGHTS[:2]:  # DeepSpeed knows its own by identity, which a proxy doesn't have
            if any(getattr(param, name, None) is proxy for proxy in weakref.getweakrefs(optimizer)):
                setattr(param, name, optimizer)
    taken_over = [(p, p._hp_mapping) for p in _mapped_params(optimizer) if p._hp_mapping_owner() not in (None, engine)]
    own = [param for param in _mapped_params(optimizer) if param._hp_mapping_owner() in (None, engine)]
    if offload := _offload_of(engine):
        remove_stock_marks(offload)
    destroy()
    for param, mapping in taken_over:
        param._hp_mapping = mapping
    for param in own:  # or they would read as zeros, and ignore a write
        vars(param).update(dict.fromkeys(_METHODS_OF_WEIGHTS, _refuse_master_weights))


def _disown(engine: Any) -> None:
    """Its model no longer keeps ``engine`` alive. It goes on working for whoever else does."""
    model = getattr(engine, "module", None)
    for module in model.modules() if model is not None else ():
        if "_ds_owners" in vars(module):
            module._ds_owners[:] = [owner for owner in module._ds_owners if owner is not engine]


def _tether_forward_hooks(engine: Any) -> None:
    for handle in filter(None, map(vars(engine).get, ("module_forward_pre_hook", "module_forward_post_hook"))):
        hooks = handle.hooks_dict_ref()
        if isinstance(hook := hooks.get(handle.id), types.FunctionType):
            hooks[handle.id] = Tether(engine, hook)


def _retire(engine: Any, old: Any) -> None:
    report(engine, "takes over the weights of an earlier engine, which is destroyed")
    old.destroy()
    old._was_replaced = True
    old.optimizer.step = _refuse_to_train


def _refuse_to_train(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "This engine was destroyed when another engine began to train some of its weights, since ZeRO can reduce a "
        "gradient for one engine only. Put the modules that share weights in one model, with one engine."
    )


def _refuse_master_weights(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "This weight's engine was deleted or destroyed, and with it the fp32 weights, gradients and optimizer state. "
        "Keep the engine or its model for as long as you use them."
    )


def _others(engine: Any) -> list[Any]:
    return [other for other in _engines if other is not engine and not _is_destroyed(other)]


def _is_destroyed(engine: Any) -> bool:
    return bool(vars(engine).get("_destroyed"))


def _hooked(engine: Any) -> set[int]:
    """Identifies each weight that has one of this engine's gradient hooks."""
    optimizer = getattr(engine, "optimizer", None)
    return set(map(id, _trained_params(optimizer))) if getattr(optimizer, "_grad_acc_hooks", ()) else set()


def _trained_params(optimizer: Any) -> list[Any]:
    groups = next(filter(None, (getattr(optimizer, f"{kind}_groups", ()) for kind in ("bit16", "bf16", "fp16"))), ())
    return [param for group in groups for param in group]


def _mapped_params(optimizer: Any) -> list[Any]:
    groups = getattr(optimizer, "bit16_groups", None) or getattr(optimizer, "bf16_groups", ())
    return [param for group in groups for param in group if hasattr(param, "_hp_mapping")]


def _offload_of(engine: Any) -> Any:
    optimizer = getattr(engine, "optimizer", None)
    offload = getattr(optimizer, "parameter_offload", optimizer)
    return offload if isinstance(offload, DeepSpeedZeRoOffload) else None
