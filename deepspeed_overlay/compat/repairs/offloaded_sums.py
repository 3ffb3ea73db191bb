"""Offloaded ZeRO-1/2 tells from the number of the micro-batch whether a weight's gradient has a sum to join.

Up to 0.18.9 it doesn't store the new sum, and so keeps only the first and the last micro-batch (DeepSpeed 7967 and
7981). On all of these releases, a weight that misses the first or the last micro-batch gets an earlier step's
gradient. The repair records where each weight's sum lies.
"""

from collections.abc import Container
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ...fixes.common import upstream_state
from ...fixes.offload.gradients import on_16_bit_gradients
from ...seams import RING, Stock
from .discarded_gradients import on_discarded_gradients
from .repair import Repair

REPAIR = Repair(
    "offloaded_sums",
    "ZeRO-1/2 with offload loses micro-batches, or gives a weight that was unused an earlier step's gradient",
    {
        "runtime/zero/stage_1_and_2.py": """
            copy_grads_in_partition async_accumulate_grad_in_cpu_via_gpu
            async_inplace_copy_grad_to_fp32_buffer_from_gpu independent_gradient_partition_epilogue step()
            finalize_gradient_accumulation_boundary
        """
    },
    last="0.19.9",
)
_SEAMS = (REPAIR.seams | RING).up_to("0.19.9")  # the ring may hand over a gradient in two parts
_LAST_TO_DROP = "0.18.9"


class HostSums:
    """The sums of this step's gradients that one optimizer has on the host."""

    def __init__(self) -> None:
        self.by_weight: dict[int, torch.Tensor] = {}
        self.ready_for_update: set[int] = set()


def _sums_of(optimizer: Any) -> HostSums:
    sums: HostSums = vars(optimizer).setdefault("_host_sums", HostSums())
    return sums


def _needs_the_repair(optimizer: Any) -> bool:
    return bool(optimizer.cpu_offload) and type(optimizer) is DeepSpeedZeroOptimizer  # ZenFlow has sums of its own


def _discard_finished_sums(optimizer: Any) -> None:
    """As on stock, zeroing has no effect between the micro-batches of a step."""
    if _needs_the_repair(optimizer) and _sums_of(optimizer).ready_for_update:
        del optimizer._host_sums


on_discarded_gradients(_SEAMS, _discard_finished_sums)


@_SEAMS.around(DeepSpeedZeroOptimizer, "async_accumulate_grad_in_cpu_via_gpu")
def leaving_it_to_the_repair(stock: Stock, self: Any, param: Any) -> None:
    if not _needs_the_repair(self):
        stock(self, param)


@_SEAMS.around(DeepSpeedZeroOptimizer, "copy_grads_in_partition")
def adding_the_earlier_sum(stock: Stock, self: Any, param: Any, *group: Any) -> None:
    number = self.get_param_id(param)
    if not _needs_the_repair(self) or self._use_compact_grad_partition_buffer(self.grad_position[number][0]):
        stock(self, param, *group)
        return
    sums, (_, start, _, numel) = _sums_of(self), self.grad_position[number]
    own = self.get_param_gradient_attribute(param).data.view(-1)[start : start + numel]
    if number in sums.by_weight:
        earlier = _master_gradient(self, number) if number in sums.ready_for_update else sums.by_weight[number]
        own.add_(self.temp_grad_buffer_for_gpu_offload[:numel].copy_(earlier, non_blocking=True))
    stock(self, param, *group)  # in a step's last backward it takes the norm, and hands the gradient to the update
    if upstream_state.at_boundary(self):
        sums.by_weight[number] = _master_gradient(self, number)
        sums.ready_for_update.add(number)
        self.clear_grad_attribute(param)
    else:
        sums.by_weight[number] = _accumulator(self, param, number).copy_(own, non_blocking=True)
        sums.ready_for_update.discard(number)


@_SEAMS.around(DeepSpeedZeroOptimizer, "independent_gradient_partition_epilogue")
def completing_the_sums(stock: Stock, self: Any) -> None:
    """A weight that has had no gradient in a step's last backward gets one of zeros."""
    sums = _sums_of(self)
    stock(self)
    self._host_sums = sums  # the oldest epilogues call zero_grad
    if _needs_the_repair(self) and upstream_state.at_boundary(self):
        _give_zeros(self, unless=sums.ready_for_update)


@_SEAMS.up_to("0.19.9", since="0.19.5").around(DeepSpeedZeroOptimizer, "finalize_gradient_accumulation_boundary")
def completing_unmanaged_sums(stock: Stock, self: Any) -> None:
    """Where the script ends each step, stock readies the sums that have begun, and leaves the old gradients."""
    stock(self)
    if _needs_the_repair(self):
        _give_zeros(self, unless=_sums_of(self).by_weight)


@on_16_bit_gradients
def _give_zeros(optimizer: Any, unless: Container[int]) -> None:
    """To every weight of this rank's but those with these numbers."""
    attribute = "grad_accum" if optimizer.use_grad_accum_attribute else "grad"
    for group, params in enumerate(optimizer.params_in_partition):
        for param in () if optimizer._use_compact_grad_partition_buffer(group) else params:
            if optimizer.get_param_id(param) not in unless and param.numel():
                REPAIR.log_effect(only_here=True)
                setattr(param, attribute, torch.zeros_like(param))
                optimizer.copy_grads_in_partition(param)


@REPAIR.seams.up_to(_LAST_TO_DROP).around(DeepSpeedZeroOptimizer, "step")
def logging_the_effect(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    kept_by_stock = min(self.gradient_accumulation_steps, 2)
    if _needs_the_repair(self) and self.partition_gradients and self.micro_step_id + 1 > kept_by_stock:
        REPAIR.log_effect()
    return stock(self, *args, **kwargs)


@_SEAMS.around(DeepSpeedZeroOptimizer, "step")
def ending_the_sums(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    vars(self).pop("_host_sums", None)
    return stock(self, *args, **kwargs)


def _master_gradient(optimizer: Any, number: int) -> torch.Tensor:
    group, _, place, numel = optimizer.grad_position[number]
    gradient: torch.Tensor = optimizer.single_partition_of_fp32_groups[group].grad[place : place + numel]
    return gradient


def _accumulator(optimizer: Any, param: Any, number: int) -> torch.Tensor:
    """This rank's part of the buffer in which stock keeps the weight's sum, since other methods read it there."""
    buffers, (_, start, _, numel) = optimizer.accumulated_grads_in_cpu, optimizer.grad_position[number]
    own = _master_gradient(optimizer, number)
    if optimizer.low_precision_master_weights_and_grads:
        buffers[number] = own
        return own
    stock_reads_the_buffer = hasattr(optimizer, "_restore_cpu_offload_grad_to_gpu")
    if own.dtype is not torch.float32 and not stock_reads_the_buffer:
        return own  # see Note [16-bit gradients]
    if number not in buffers:
        buffer = torch.zeros(param.numel(), dtype=param.dtype, device="cpu")
        buffers[number] = get_accelerator().pin_memory(buffer) if optimizer.cpu_offload_pin_memory else buffer
    own = buffers[number][start : start + numel]
    return own
