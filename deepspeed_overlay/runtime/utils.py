"""Seam in DeepSpeed's ``runtime/utils.py``: the hooks that an engine puts on the outputs of a forward."""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.utils import OutputBackwardHookManager

from ..compat.backports import sums_every_backward
from ..fixes.common.hook_watch import discount_hooks
from ..fixes.free_on_delete.ownership import tether_output_hooks
from ..fixes.repairs.backward_calls import begin_every_backward
from ..seams import Stock, around


@around(OutputBackwardHookManager, "register_hooks_on_outputs")
def register_hooks_on_outputs(stock: Stock, self: Any, outputs: Any) -> None:
    stock(self, outputs)
    if isinstance(engine := getattr(self.preprocess_per_tensor_fn, "__self__", None), DeepSpeedEngine):
        discount_hooks(len(self.hook_handles))
        if sums_every_backward(engine):
            begin_every_backward(engine, self)
        tether_output_hooks(engine, self)
