"""ZeRO-1 with bf16 weights and fp32 sums all-reduces the sums before it adds the last gradients. DeepSpeed 7985."""

from typing import Any

from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.engine import DeepSpeedEngine

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "bf16_sums",
    "ZeRO-1 with bf16 weights and fp32 sums doesn't reduce a step's last micro-batch",
    {"runtime/engine.py": "_backward_epilogue", "runtime/bf16_optimizer.py": "backward_epilogue"},
    first="0.18.3",
    last="0.18.9",
)


@REPAIR.seams.around(DeepSpeedEngine, "_backward_epilogue")
def adding_before_the_reduction(stock: Stock, self: Any) -> None:
    optimizer = self.optimizer
    if not isinstance(optimizer, BF16_Optimizer):
        stock(self)
        return
    if self.enable_backward_allreduce and self.dp_world_size > 1 and not optimizer.immediate_grad_update:
        REPAIR.log_effect()
    optimizer.backward_epilogue()
    optimizer.backward_epilogue = lambda: None  # stock calls it after the all-reduce
    try:
        stock(self)
    finally:
        del optimizer.backward_epilogue
