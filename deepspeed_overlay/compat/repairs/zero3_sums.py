"""ZeRO-3 keeps no record of which weights have had a gradient in this step.

In a step's first backward each gradient replaces its weight's sum, and in later ones it is added. So the sum of a
weight that misses the first backward still holds the gradient of an earlier step.
"""

from collections.abc import Iterable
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
    {
        "runtime/zero/stage3.py": """
            partition_grads independent_gradient_partition_epilogue finalize_gradient_accumulation_boundary zero_grad
            _pre_step()
        """
    },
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
    if upstream_state.at_boundary(self):
        _give_zeros(self, unless=_ready_for_update(self))


@_SEAMS.up_to("0.19.9", since="0.19.4").around(Stage3, "finalize_gradient_accumulation_boundary")
def completing_unmanaged_sums(stock: Stock, self: Any) -> None:
    """Where the script ends each step, stock readies the sums that have begun, and leaves the old ones."""
    stock(self)
    _give_zeros(self, unless=vars(self).get("_sums", ()))
    self._sums = dict.fromkeys(vars(self).get("_sums", ()), True)


def _ready_for_update(optimizer: Any) -> list[int]:
    return [ds_id for ds_id, is_ready in vars(optimizer).get("_sums", {}).items() if is_ready]


def _give_zeros(optimizer: Any, unless: Iterable[int]) -> None:
    """To every weight but those with these ids."""
    spared, device = set(unless), get_accelerator().current_device_name()
    if not vars(optimizer).get("_sums") and optimizer.reducer is None:
        return  # it fills its own sums, as SuperOffload, ZenFlow and DeepCompile do
    if lacking := [param for group in optimizer.fp16_groups for param in group if param.ds_id not in spared]:
        REPAIR.log_effect()
        sums = upstream_state.gradient_partitions(optimizer, [param.ds_id for param in lacking])
        for param, own in zip(lacking, sums, strict=True):
            optimizer.partition_grads([param], [torch.zeros_like(own, device=device)])
        if optimizer.reduce_and_partition_stream is not None:  # the step looks for an overflow there, or on the host
            current_stream().synchronize()


@_SEAMS.around(Stage3, "_pre_step")
@_SEAMS.around(Stage3, "zero_grad")
def restarting_the_sums(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    vars(self).pop("_sums", None)
    return stock(self, *args, **kwargs)


@_SEAMS.around(Stage3, "_pre_step")
def completing_the_sums_of_a_forced_step(stock: Stock, self: Any) -> None:
    """With offload only a step's last backward readies a sum, and the script may step without one."""
    if not all(vars(self).get("_sums", {}).values()):
        upstream_state.mark_boundary(self, True)
        _give_zeros(self, unless=_ready_for_update(self))
    stock(self)
