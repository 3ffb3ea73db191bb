"""ZeRO-1's bf16 optimizer lists all gradients of a group, and numbers only the weights of this rank's partition."""

from typing import Any

from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.utils import mixed_precision_linkage

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "bf16_gradient_index",
    "safe_get_full_grad and safe_set_full_grad reach another weight's gradient under ZeRO-1 with bf16 and fp32 sums",
    {"runtime/bf16_optimizer.py": "_link_all_hp_params", "utils/mixed_precision_linkage.py": ".get_full_hp_grad"},
    last="0.19.7",
)


@REPAIR.seams.around(BF16_Optimizer, "_link_all_hp_params")
def numbering_all_weights(stock: Stock, self: Any) -> None:
    stock(self)
    for params in self.bf16_groups:
        for index, param in enumerate(params):
            param._index_in_param_group, param.ds_was_renumbered = index, True


@REPAIR.seams.around(mixed_precision_linkage, "get_full_hp_grad")
@REPAIR.seams.around(mixed_precision_linkage, "set_full_hp_grad")
def logging_the_effect(stock: Stock, param: Any, *args: Any) -> Any:
    if getattr(param, "ds_was_renumbered", False):
        REPAIR.log_effect()
    return stock(param, *args)
