"""ZeRO-2 looks for its running sum among the finished sums, so each micro-batch starts the sum afresh."""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "dropped_micro_batches",
    "ZeRO-2 keeps only the last micro-batch of a step",
    {"runtime/zero/stage_1_and_2.py": "independent_gradient_partition_epilogue"},
    first="0.17.6",
    last="0.18.2",
)


@REPAIR.seams.around(DeepSpeedZeroOptimizer, "independent_gradient_partition_epilogue")
def adding_to_the_running_sums(stock: Stock, self: Any) -> None:
    begun = {group: () for group, sums in self.all_grad_tensors.items() if sums is not None}
    self.averaged_gradients.update(begun)  # stock only asks whether an entry is None
    try:
        stock(self)
    finally:
        self.averaged_gradients.update({group: None for group in begun if not self.averaged_gradients[group]})


@REPAIR.seams.around(DeepSpeedEngine, "allreduce_gradients")
def logging_the_effect(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    if self.zero_optimization_stage() == 2 and not (
        self.is_gradient_accumulation_boundary() or self.zero_cpu_offload()
    ):
        REPAIR.log_effect()
    stock(self, *args, **kwargs)
