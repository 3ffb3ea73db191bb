"""With ``immediate_grad_update``, ZeRO-1's bf16 optimizer adds ``.grad`` to the fp32 sum and leaves it in place.

A weight that gets a second gradient in the same backward has its first one added again.
"""

from typing import Any

from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "bf16_hooks",
    "ZeRO-1 with bf16 weights and fp32 sums counts a gradient twice if reentrant checkpoints share its weight",
    {"runtime/bf16_optimizer.py": "accumulate_hp_grads_and_remove_lp _update_hp_grad"},
    last="0.19.7",
)


@REPAIR.seams.around(BF16_Optimizer, "accumulate_hp_grads_and_remove_lp")
def dropping_the_gradient(stock: Stock, self: Any, param: Any, *args: Any) -> None:
    stock(self, param, *args)
    param.grad = None
    added = vars(self).setdefault("_added_in_this_backward", set())
    if id(param) in added:
        REPAIR.log_effect()
    added.add(id(param))


@REPAIR.seams.around(BF16_Optimizer, "update_hp_grads")
def ending_the_backward(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    vars(self).pop("_added_in_this_backward", None)
    stock(self, *args, **kwargs)
