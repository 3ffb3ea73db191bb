# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps an offloaded job's gradient sums on the device between the micro-batches of a step, within a memory budget.

Otherwise each micro-batch fetches the sums from the host and sends them back. DeepSpeed adds to an accumulation buffer
wherever that lies, so it is only given another one. A step's last backward still copies the sums to the host.
"""

from collections.abc import Mapping
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from ..common import upstream_state


def part_of(optimizer: Any, param: Any, buffer: torch.Tensor) -> torch.Tensor:
    """This weight's slice of a buffer that is laid out like its master partition."""
    *_, place, numel = optimizer.grad_position[optimizer.get_param_id(param)]
    return buffer[place : place + numel]


def zero3_adds_to(optimizer: Any, sub_group: int, buffer: torch.Tensor) -> bool:
    """Whether this is the sub-group's accumulation buffer. ``offload_states`` may have moved that, or put it away."""
    first = getattr(optimizer, upstream_state.GRADIENT_PARTITIONS).get(optimizer.fp16_groups[sub_group][0].ds_id)
    return first is not None and bool(first.data_ptr() == buffer.data_ptr())


class DeviceSums:
    """The accumulation buffers of one optimizer's master partitions that are on the device, each whole."""

    def __init__(self, engine: Any, optimizer: Any, buffers: Mapping[Any, torch.Tensor], is_zero3: bool) -> None:
        """``buffers`` has the 16-bit accumulation buffer of each master partition that has one on the host."""
        masters = optimizer.fp32_partitioned_groups_flat if is_zero3 else optimizer.single_partition_of_fp32_groups
        # Older releases keep no record of which sums have begun. ZeRO-1 reduces only in a step's last backward.
        begun = upstream_state.ids_with_gradients if is_zero3 else upstream_state.ids_with_host_sums
        can_move = begun(optimizer) is not None and (is_zero3 or optimizer.partition_gradients)
        self._on_host = {index: buffers[m] for index, m in enumerate(masters) if can_move and m in buffers}
        self._on_device: dict[int, torch.Tensor] = {}  # likewise by the partition's index
        self._config, self._optimizer, self._is_zero3 = engine._config, optimizer, is_zero3

    def is_on_device(self, index: int) -> bool:
        return index in self._on_device

    def wanted_bytes(self) -> int:
        accumulates = self._config.gradient_accumulation_steps > 1
        return sum(buffer.nbytes for buffer in self._on_host.values()) if accumulates else 0

    def held_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._on_device.values())

    def grow(self, nbytes: int) -> None:
        """Call between steps, when no sum has begun."""
        self.shrink(self.wanted_bytes())  # the script may have stopped accumulating
        for index, on_host in self._on_host.items():
            fits = self.held_bytes() + on_host.nbytes <= min(nbytes, self.wanted_bytes())
            if (
                fits
                and index not in self._on_device
                and (not self._is_zero3 or zero3_adds_to(self._optimizer, index, on_host))
            ):
                self._on_device[index] = torch.zeros_like(on_host, device=get_accelerator().current_device_name())
                self._give_to_deepspeed(index, self._on_device[index])

    def shrink(self, nbytes: int) -> None:
        """The host waits for the sums that have begun."""
        while self.held_bytes() > max(0, nbytes):
            get_accelerator().synchronize()  # after a backward that raised, some may still be being added
            index, on_device = self._on_device.popitem()
            for param in filter(self._has_a_sum, self._params_of(index)):
                there, here = (part_of(self._optimizer, param, each) for each in (self._on_host[index], on_device))
                there.copy_(here, non_blocking=True)
            get_accelerator().synchronize()
            self._give_to_deepspeed(index, self._on_host[index])

    def begin_step(self) -> None:
        """With unmanaged accumulation, ZeRO-3 would look for an overflow on the host before the sums have arrived."""
        if self._on_device:
            get_accelerator().synchronize()

    def stay_on_the_host(self) -> None:
        self.shrink(0)
        self._on_host = {}

    def _give_to_deepspeed(self, index: int, buffer: torch.Tensor) -> None:
        if self._is_zero3:
            parts = {param.ds_id: part_of(self._optimizer, param, buffer) for param in self._params_of(index)}
            getattr(self._optimizer, upstream_state.GRADIENT_PARTITIONS).update(parts)
        else:
            self._optimizer.accumulated_grads_in_cpu[index] = buffer

    def _has_a_sum(self, param: Any) -> bool:
        if self._is_zero3:
            return param.ds_id in (upstream_state.ids_with_gradients(self._optimizer) or ())
        number, begun = self._optimizer.get_param_id(param), upstream_state.ids_with_host_sums(self._optimizer) or ()
        return number in begun and upstream_state.is_in_the_accumulator(self._optimizer, number)

    def _params_of(self, index: int) -> Any:
        return (self._optimizer.fp16_groups if self._is_zero3 else self._optimizer.params_in_partition)[index]
