"""A second ZeRO-1/2 backward after a step's last one replaces the step's gradients, or averages them twice."""

from typing import Any

from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ...fixes.repairs.finished_sums import add_finished_sums, note_zeroed_gradients, take_finished_sums
from ...seams import Stock
from .discarded_gradients import on_discarded_gradients
from .repair import Repair

REPAIR = Repair(
    "second_backward",
    "ZeRO-1/2 loses or shrinks a step's gradients if another backward follows its last one",
    {"runtime/zero/stage_1_and_2.py": "independent_gradient_partition_epilogue get_flat_partition()"},
    first="0.17.6",
)


@REPAIR.seams.around(DeepSpeedZeroOptimizer, "independent_gradient_partition_epilogue")
def adding_to_the_finished_sums(stock: Stock, self: Any) -> None:
    finished = take_finished_sums(self)
    stock(self)
    add_finished_sums(self, finished)
    if finished:
        REPAIR.log_effect()


on_discarded_gradients(REPAIR.seams, note_zeroed_gradients)
