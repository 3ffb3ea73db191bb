"""``loss.backward()`` divides by the accumulation at every engine output that a gradient passes. DeepSpeed 3472."""

from typing import Any

from deepspeed.runtime import utils

from ...fixes.repairs.output_division import Hook, dividing_once
from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "chained_outputs",
    "loss.backward() divides by the accumulation again at each engine output that a gradient passes",
    {
        "runtime/utils.py": "_make_backward_hook _traverse_and_register_hooks",
        "runtime/engine.py": "_backward_prologue_per_tensor",
    },
    first="0.18.3",
)


@REPAIR.seams.around(getattr(utils, "OutputBackwardHookManager", utils), "_make_backward_hook")
def _make_backward_hook(stock: Stock, self: Any, tensor: Any) -> Hook:
    return dividing_once(self, tensor, stock(self, tensor), REPAIR.log_effect)
