"""``engine.backward()`` leaves the division by the accumulation to the hooks on the engine's outputs.

That is right only if each path from the loss to a weight passes exactly one output. Logits beside the loss make it
two, and a penalty on the weights makes it none. 0.18.3 also divides in spite of ``scale_wrt_gas=False``, which
accelerate passes. Where the hooks are right they stay, since dividing the loss would round differently.
"""

from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine

from ...fixes.repairs.output_division import edges_to_outputs, is_output
from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "loss_division",
    "engine.backward() divides some gradients by the accumulation twice, or not at all",
    {
        "runtime/engine.py": "DeepSpeedEngine.backward _backward_prologue_per_tensor",
        "runtime/utils.py": "_make_backward_hook _traverse_and_register_hooks",
    },
    first="0.18.3",
    last="0.19.5",
)

# A stack with an entry for each running engine.backward(). Its top says whether the hooks of any engine may divide.
_hooks_divide = [True]


@REPAIR.seams.around(DeepSpeedEngine, "backward")
def backward(stock: Stock, self: Any, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
    steps = self.gradient_accumulation_steps()
    if scale_wrt_gas and steps > 1 and torch.is_tensor(loss) and not _passes_one_output(loss):
        REPAIR.log_effect()
        loss, scale_wrt_gas = loss / steps, False
    _hooks_divide.append(scale_wrt_gas)
    try:
        return stock(self, loss, retain_graph, scale_wrt_gas)
    finally:
        _hooks_divide.pop()
        self._scale_wrt_gas = True  # or False would hold for a later loss.backward()


@REPAIR.seams.around(DeepSpeedEngine, "_backward_prologue_per_tensor")
def divide_at_an_output(stock: Stock, self: Any, grad: Any) -> Any:
    is_earlier_stage = self.pipeline_parallelism and not self.is_last_stage()  # its gradients arrive divided
    if _hooks_divide[-1] and not is_earlier_stage:
        return stock(self, grad)
    if self.gradient_accumulation_steps() > 1 and getattr(self, "_scale_wrt_gas", True):
        REPAIR.log_effect()
    return grad


def _passes_one_output(loss: torch.Tensor) -> bool:
    """Whether every path from ``loss`` to a leaf does."""
    seen, todo = set(), [(loss.grad_fn, loss.output_nr)]
    while todo:
        node, output_number = edge = todo.pop()
        if node is None or edge in seen:
            continue
        seen.add(edge)
        if not is_output(node, output_number):
            if not node.next_functions:
                return False
            todo.extend(node.next_functions)
        elif any(edges_to_outputs(node)):
            return False
    return True
