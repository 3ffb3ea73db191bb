"""With offload, ``safe_set_full_grad`` and its kin leave the old norm for clipping. DeepSpeed 7292."""

from typing import Any

from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stage2
from deepspeed.utils import mixed_precision_linkage

from ...fixes.repairs.edited_gradients import note_set_gradient, refresh_norms
from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "edited_gradients",
    "an offloaded optimizer clips by the norm that a gradient had before the script set it",
    {
        "runtime/zero/stage_1_and_2.py": """
            complete_grad_norm_calculation_for_cpu_offload set_norm_for_param_grad_in_gpu
        """,
        "runtime/zero/stage3.py": """
            complete_grad_norm_calculation_for_cpu_offload() set_fp32_grad_for_param set_local_grad_for_param()
            update_fp32_grad_for_param_vectorized()
        """,
        "utils/mixed_precision_linkage.py": ".set_full_hp_grad",
    },
)
_ZERO3 = REPAIR.seams.up_to("0.19.9")


@REPAIR.seams.around(mixed_precision_linkage, "set_full_hp_grad")
def set_full_hp_grad(stock: Stock, param: Any, value: Any) -> None:
    stock(param, value)
    note_set_gradient(param)


@REPAIR.seams.around(Stage2, "complete_grad_norm_calculation_for_cpu_offload")
def zero12_norm(stock: Stock, self: Any, params: Any) -> Any:
    if refresh_norms(self, params, self.single_partition_of_fp32_groups):
        REPAIR.log_effect()
    return stock(self, params)


@_ZERO3.around(Stage3, "set_fp32_grad_for_param")
@_ZERO3.around(Stage3, "set_local_grad_for_param")
def set_gradient(stock: Stock, self: Any, value: Any, param: Any) -> None:
    stock(self, value, param)
    note_set_gradient(param)


@REPAIR.seams.up_to("0.19.9", since="0.16.9").around(Stage3, "update_fp32_grad_for_param_vectorized")
def update_gradients(stock: Stock, self: Any, update_func: Stock, param_list: list[Any]) -> None:
    stock(self, update_func, param_list)
    for param in param_list:
        note_set_gradient(param)


@_ZERO3.around(Stage3, "complete_grad_norm_calculation_for_cpu_offload")
def zero3_norm(stock: Stock, self: Any, params: Any) -> Any:
    if refresh_norms(self, params, self.fp32_partitioned_groups_flat):
        REPAIR.log_effect()
    return stock(self, params)
