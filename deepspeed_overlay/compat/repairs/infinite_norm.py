"""A gradient norm that isn't finite becomes -1, which the step squares into a small norm that clips nothing."""

import math
from typing import Any

from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stage2

from ...seams import Stock
from .repair import Repair

_NORMS = "get_grad_norm_direct complete_grad_norm_calculation_for_cpu_offload"
REPAIR = Repair(
    "infinite_norm",
    "a gradient whose norm isn't finite is logged with a norm of about 1, and isn't clipped",
    {
        "runtime/zero/stage_1_and_2.py": f"{_NORMS} scaled_global_norm",
        "runtime/zero/stage3.py": f"{_NORMS} DeepSpeedZeroOptimizer_Stage3.step",
    },
    first="0.16.6",
    last="0.19.7",
)


def reporting_infinity(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Clipping then scales the gradients to zero, as torch's does."""
    norm = stock(*args, **kwargs)
    if norm < 0:
        REPAIR.log_effect()
        return norm * -math.inf
    return norm


for _optimizer in (Stage2, Stage3):
    for _name in _NORMS.split():
        REPAIR.seams.around(_optimizer, _name)(reporting_infinity)
