"""A ZeRO-1/2 step that no backward knew to be coming fails, or with offload leaves out the step's gradients."""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ...fixes.repairs.forced_step import finish_the_sums, note_epilogue, note_reduction
from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "forced_step",
    "a ZeRO-1/2 step fails or leaves out its gradients, unless the last backward knew that it was the last",
    {
        "runtime/engine.py": "allreduce_gradients _take_model_step()",
        "runtime/zero/stage_1_and_2.py": "independent_gradient_partition_epilogue()",
    },
)


@REPAIR.seams.around(DeepSpeedEngine, "allreduce_gradients")
def allreduce_gradients(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    if type(self.optimizer) is DeepSpeedZeroOptimizer:
        note_reduction(self)


@REPAIR.seams.around(DeepSpeedZeroOptimizer, "independent_gradient_partition_epilogue")
def independent_gradient_partition_epilogue(stock: Stock, self: Any) -> None:
    note_epilogue(self)
    stock(self)


@REPAIR.seams.around(DeepSpeedEngine, "_take_model_step")
def _take_model_step(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    is_managed = getattr(self._config, "managed_gradient_accumulation", True)  # else stock finishes the sums itself
    if is_managed and finish_the_sums(self):
        REPAIR.log_effect()
    stock(self, *args, **kwargs)
