"""Stage 0 in bf16 never zeroes its gradients (DeepSpeed 7839), and saves no optimizer state (DeepSpeed 7786).

From 0.18.3 it also divides the gradients by a loss scale that it hasn't applied. A mend would change what checkpoints
hold, so the job is stopped.
"""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "stage0_bf16",
    "bf16 training at stage 0 never zeroes its gradients",
    {"runtime/engine.py": "_do_optimizer_sanity_check _configure_fp16_optimizer _take_model_step"},
    first="0.17.6",
    last="0.18.5",
    stops_the_job=True,
)


@REPAIR.seams.around(DeepSpeedEngine, "_take_model_step")
def refusing_to_update(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    is_fp16_wrapper = type(self.optimizer).__name__ in ("FP16_Optimizer", "FP16_UnfusedOptimizer")
    if self.bfloat16_enabled() and is_fp16_wrapper:
        raise RuntimeError(f"On this DeepSpeed, {REPAIR.fault}. Use ZeRO stage 1, or move to DeepSpeed 0.18.6.")
    return stock(self, *args, **kwargs)
