"""``loss.backward()`` divides by the accumulation at every engine output that a gradient passes. DeepSpeed 3472."""

from typing import Any

from deepspeed.runtime import utils
from deepspeed.runtime.engine import DeepSpeedEngine

from ...fixes.repairs.output_division import Hook, dividing_once, note_forward_start
from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "chained_outputs",
    "loss.backward() divides by the accumulation again at each engine output that a gradient passes",
    {
        "runtime/utils.py": "_make_backward_hook _traverse_and_register_hooks",
        "runtime/engine.py": "_backward_prologue_per_tensor DeepSpeedEngine.forward()",
    },
    first="0.18.3",
)


@REPAIR.seams.around(getattr(utils, "OutputBackwardHookManager", utils), "_make_backward_hook")
def _make_backward_hook(stock: Stock, self: Any, tensor: Any) -> Hook:
    return dividing_once(self, tensor, stock(self, tensor), REPAIR.log_effect)


@REPAIR.seams.around(DeepSpeedEngine, "forward")
def forward(stock: Stock, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    note_forward_start(self)
    return stock(self, *args, **kwargs)
