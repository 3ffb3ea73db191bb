"""ZeRO-3 keeps no record of which weights have had a gradient in this step.

In a step's first backward each gradient replaces its weight's sum, and in later ones it is added. So the sum of a
weight that misses the first backward still holds the gradient of an earlier step.
"""

from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

from ...fixes.common import upstream_state
from ...fixes.common.streams import current_stream
from ...seams import RELEASE, Stock
from .repair import Repair

REPAIR = Repair(
    "zero3_sums",
    "ZeRO-3 gives a weight that misses a step's first micro-batch an earlier step's gradient",
    {"runtime/zero/stage3.py": "partition_grads independent_gradient_partition_epilogue zero_grad _pre_step()"},
    last="0.19.9",
)
_SEAMS = (REPAIR.seams | RELEASE).up_to("0.19.9")  # the ZeRO-3 fix may hand over a gradient in two parts


@_SEAMS.around(Stage3, "partition_grads")
def adding_after_the_first(stock: Stock, self: Any, params: list[Any], partitions: list[torch.Tensor]) -> Any:
    ready_for_update, micro_step, buffers = vars(self).setdefault("_sums", {}), self.micro_step_id, []
    try:
        for param, partition in zip(params, partitions, strict=True):
            self.micro_step_id = int(param.ds_id in ready_for_update)
            if micro_step and not self.micro_step_id and len(partition):
                REPAIR.log_effect()
            buffers += stock(self, [param], [partition])
            ready_for_update[param.ds_id] = not self.offload_optimizer or upstream_state.at_boundary(self)
    finally:
        self.micro_step_id = micro_step
    return buffers


@_SEAMS.around(Stage3, "independent_gradient_partition_epilogue")
def completing_the_sums(stock: Stock, self: Any) -> None:
    """A weight whose sum isn't ready after a step's last backward gets a gradient of zeros."""
    stock(self)
    ready, device = vars(self).get("_sums", {}), get_accelerator().current_device_name()
    fills_its_own_sums = not ready and self.reducer is None  # as SuperOffload, ZenFlow and DeepCompile do
    if fills_its_own_sums or not upstream_state.at_boundary(self):
        return
    if lacking := [param for group in self.fp16_groups for param in group if not ready.get(param.ds_id)]:
        REPAIR.log_effect()
        for param, own in zip(
            lacking, upstream_state.gradient_partitions(self, [p.ds_id for p in lacking]), strict=True
        ):
            self.partition_grads([param], [torch.zeros_like(own, device=device)])
        if self.reduce_and_partition_stream is not None:  # the step looks for an overflow there, or on the host
            current_stream().synchronize()


@_SEAMS.around(Stage3, "_pre_step")
@_SEAMS.around(Stage3, "zero_grad")
def restarting_the_sums(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    vars(self).pop("_sums", None)
    return stock(self, *args, **kwargs)
