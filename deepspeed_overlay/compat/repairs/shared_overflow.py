"""Under ZeRO-1, each rank decides from its own partition whether fp16 has overflowed. DeepSpeed 7580."""

from typing import Any

from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "shared_overflow",
    "ZeRO-1 skips a step that has overflowed on some ranks only",
    {"runtime/zero/stage_1_and_2.py": "has_overflow"},
    first="0.17.1",
    last="0.17.6",
)


@REPAIR.seams.around(DeepSpeedZeroOptimizer, "has_overflow")
def on_any_rank(stock: Stock, self: Any, partition_gradients: bool = True) -> bool:
    """Stock all-reduces its verdict only for partitioned gradients."""
    overflowed: bool = stock(self, partition_gradients=True)
    if overflowed and not partition_gradients:
        REPAIR.log_effect()
    return overflowed
