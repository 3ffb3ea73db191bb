"""Seam in DeepSpeed's ``parameter_offload.py``. The logic is in ``module_hooks``."""

from typing import Any

from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from ...seams import Stock, around


@around(DeepSpeedZeRoOffload, "_register_deepspeed_module")
def _register_deepspeed_module(stock: Stock, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    hooks = self.param_coordinator.module_hooks
    if hooks is None:
        stock(self, module, *args, **kwargs)
    else:  # libraries take the hooks off to generate, and put them back through here
        self.forward_hooks.extend(hooks.register(module))
