"""Two of the engine's constants are equal, so ZeRO-1 with bf16 weights and fp32 sums gets the optimizer for fp16.

That one partitions nothing and sums in bf16. From 0.18.3 it also divides by a loss scale that it hasn't applied.
"""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "bf16_optimizer",
    "ZeRO-1 with bf16 weights and fp32 sums gets the optimizer that is meant for fp16",
    {"runtime/engine.py": "_do_optimizer_sanity_check _configure_fp16_optimizer _configure_checkpointing"},
    first="0.17.6",
    last="0.18.4",
)


@REPAIR.seams.around(DeepSpeedEngine, "_configure_fp16_optimizer")
def choosing_the_bf16_optimizer(stock: Stock, self: Any, optimizer: Any, *args: Any) -> Any:
    if not (self.zero_optimization() and self.bfloat16_enabled()):
        return stock(self, optimizer, *args)
    REPAIR.log_effect()
    wrapped = self._configure_bf16_optimizer(optimizer)
    wrapped.custom_loss_scaler, wrapped.scale_if_loss = False, lambda loss: loss  # its base class expects a scaler
    wrapped.torch_autocast_gradscaler = None
    return wrapped
