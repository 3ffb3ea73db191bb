"""Seams in DeepSpeed's ``parameter_offload.py``."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload, ZeROOrderedDict

from ...fixes.event_release.released_reads import needs_no_gather
from ...fixes.free_on_delete.weak_links import WeakStack
from ...seams import FREE, RELEASE, Stock


def _held_weakly(modules: Iterable[Any]) -> WeakStack:
    stack = WeakStack()
    for module in modules:  # of engines made before enable()
        stack.append(module)
    return stack


FREE.derive(parameter_offload, "FWD_MODULE_STACK", _held_weakly)


@RELEASE.around(ZeROOrderedDict, "__getitem__")
def look_up(stock: Stock, self: Any, key: str) -> Any:
    return OrderedDict.__getitem__(self, key) if needs_no_gather(self, key) else stock(self, key)


@RELEASE.around(DeepSpeedZeRoOffload, "destroy")
def destroy(stock: Stock, self: Any) -> None:
    if self.param_coordinator.module_hooks is not None:
        self.param_coordinator.module_hooks.release_all()
    stock(self)


@RELEASE.around(DeepSpeedZeRoOffload, "partition_all_parameters")
def partition_all_parameters(stock: Stock, self: Any) -> None:
    if (coordinator := self.param_coordinator).module_hooks is None:
        stock(self)
    else:  # stock would repeat the check that this ends with
        coordinator.release_and_reset_all(self.module)


@RELEASE.around(DeepSpeedZeRoOffload, "_register_deepspeed_module")
def _register_deepspeed_module(stock: Stock, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    hooks = self.param_coordinator.module_hooks
    if hooks is None:
        stock(self, module, *args, **kwargs)
    else:  # libraries take the hooks off to generate, and put them back through here
        self.forward_hooks.extend(hooks.register(module))
