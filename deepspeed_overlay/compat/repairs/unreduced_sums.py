"""ZeRO-1 with sums in another dtype reduces a temporary cast of each sum, and updates with the local gradient."""

from typing import Any

from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "unreduced_sums",
    "ZeRO-1 with a grad_accum_dtype of its own never averages the ranks' gradients",
    {"runtime/zero/stage_1_and_2.py": "get_gradient_for_reduction reduce_independent_p_g_buckets_and_remove_grads()"},
    last="0.19.7",
)


@REPAIR.seams.around(DeepSpeedZeroOptimizer, "reduce_independent_p_g_buckets_and_remove_grads")
def keeping_the_cast(stock: Stock, self: Any, param: Any, i: int) -> None:
    if self.use_grad_accum_attribute and param.grad_accum is not None:
        REPAIR.log_effect()
        param.grad_accum = param.grad_accum.to(self.dtype)
    stock(self, param, i)
