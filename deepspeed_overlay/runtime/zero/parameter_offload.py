"""Seams in DeepSpeed's ``parameter_offload.py``."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload, ZeROOrderedDict

from ...fixes.lifetime.weak_links import WeakStack
from ...fixes.zero3.released_reads import needs_no_gather
from ...seams import FREE, RELEASE, Stock


def _held_weakly(modules: Iterable[Any]) -> WeakStack:
    stack = WeakStack()
    for module in modules:  # of engines made before enable()
        stack.append(module)
    return stack


FREE.derive(parameter_offload, "FWD_MODULE_STACK", _held_weakly)


def _look_up_before(stock: Stock) -> Stock:
    """Every use of a module's weight comes here, so this seam is a function of its own with no wrapper."""
    look_up = OrderedDict.__getitem__

    def __getitem__(self: Any, key: str) -> Any:
        param = look_up(self, key)
        return param if param is None or needs_no_gather(self, param) else stock(self, key)

    return __getitem__


RELEASE.derive(ZeROOrderedDict, "__getitem__", _look_up_before)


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
