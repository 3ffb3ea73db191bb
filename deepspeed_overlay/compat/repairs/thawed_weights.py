"""A weight that is frozen when the engine is built never trains, even once it is unfrozen. DeepSpeed 5639."""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from ...fixes.repairs.thawed_weights import note_frozen_weights, refuse_thawed_weights
from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "thawed_weights",
    "a weight that was frozen at initialize() never trains, even once it is unfrozen",
    {"runtime/engine.py": "_configure_zero_optimizer() _configure_bf16_optimizer() allreduce_gradients()"},
    stops_the_job=True,
)


@REPAIR.seams.around(DeepSpeedEngine, "_configure_zero_optimizer")
@REPAIR.seams.around(DeepSpeedEngine, "_configure_bf16_optimizer")
def noting_frozen_weights(stock: Stock, self: Any, optimizer: Any) -> Any:
    note_frozen_weights(self, optimizer)
    return stock(self, optimizer)


@REPAIR.seams.around(DeepSpeedEngine, "allreduce_gradients")
def allreduce_gradients(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    refuse_thawed_weights(self)
