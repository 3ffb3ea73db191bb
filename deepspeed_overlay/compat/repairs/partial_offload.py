"""With ``offload_optimizer.ratio`` below 1, ZeRO-3 keeps a second optimizer that nothing else knows of.

It misses every change of the learning rate, and checkpoints lack its state. A mend would change what checkpoints hold,
so the job is stopped.
"""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "partial_offload",
    "with an offload ratio below 1, some weights ignore the learning rate's schedule and lose their state on a resume",
    {"runtime/zero/stage3.py": "_optimizer_step _rigid_state_dict .backup_optimizer"},
    last="0.19.9",
    stops_the_job=True,
)


@REPAIR.seams.around(DeepSpeedEngine, "_configure_zero_optimizer")
def refusing_the_ratio(stock: Stock, self: Any, optimizer: Any) -> Any:
    trains = optimizer is not None and type(optimizer).__name__ != "DummyOptim"
    offloads = trains and self.zero_optimization_partition_weights() and self.zero_use_cpu_optimizer()
    if offloads and self.zero_partial_offload() < 1:
        raise RuntimeError(f"On this DeepSpeed, {REPAIR.fault}. Remove the ratio, or move to DeepSpeed 0.20.2.")
    return stock(self, optimizer)
