# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Takes the place of DeepSpeedCPUAdam's ``step``, and of the copy to the model's weights that follows it."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from ..common import torch_private
from ..common.engine_log import announce
from . import pinned
from .adam import AdamStep, AdamTensors
from .device_state import MOMENTS, DeviceState
from .gradients import GradientFragments, HostGradients
from .pieces import PiecewiseAdam
from .threads import update_threads


def with_offloaded_update(step: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a ZeRO optimizer's ``step``."""

    @functools.wraps(step)
    def call(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        update = optimizer.offloaded_update
        with contextlib.nullcontext() if update is None else update.stepping(optimizer.optimizer):
            return step(optimizer, *args, **kwargs)

    return call


class OffloadedUpdate:
    """The update of one ZeRO optimizer whose state is on the host. The state stays where Adam itself keeps it.

    A script that hooks, wraps, calls or replaces Adam's own ``step`` expects whole fp32 gradients there, and may
    change the master weights before they are copied. From then on the update is left to that ``step``.
    """

    def __init__(
        self, adam: Any, gradients: HostGradients, pieces: PiecewiseAdam, device_state: DeviceState, is_pinned: bool
    ) -> None:
        self.gradients = gradients
        self.device_state = device_state
        self._adam = adam
        self._pieces: PiecewiseAdam | None = pieces  # None once the update is left to Adam
        self._is_pinned = is_pinned
        notice = weakref.WeakMethod(self._notice_a_step)  # the script may keep Adam, which doesn't keep the engine
        handle = adam.register_step_pre_hook(lambda *_: (method := notice()) and method())
        weakref.finalize(self, handle.remove).atexit = False

    @property
    def is_stepping(self) -> bool:
        return self.gradients.is_stepping

    @contextlib.contextmanager
    def stepping(self, adam: Any) -> Iterator[None]:
        """Goes around the whole step of the ZeRO optimizer, whose ``adam`` the script may have replaced."""
        with update_threads():
            if adam is not self._adam or torch_private.count_step_wrappers(adam) > 1:  # one is our own hook
                self._leave_to_adam()
                self._adam = adam
            self.gradients.begin_step()
            try:
                yield
            finally:
                self.gradients.end_step()

    def step_zero12(self, optimizer: Any, group: int, stock_step: Callable[[], object]) -> None:
        """Updates one parameter group. ``stock_step`` is DeepSpeed's own step for it."""
        master, settings = optimizer.single_partition_of_fp32_groups[group], self._adam.param_groups[group]
        (weights,) = optimizer.get_bit16_param_group(group)
        if group == 0 and any([self._pin_moments(each) for each in optimizer.single_partition_of_fp32_groups]):
            optimizer._hp_optimizer_states_linked = False  # the weights' views of the moments are old
        scale = self.gradients.prepare(master, optimizer.params_in_partition[group])
        self._step(master, settings, weights.data, scale, stock_step)
        optimizer._lazy_init_hp_params_optimizer_state()

    def step_zero3(
        self, optimizer: Any, sub_group: int, stock_step: Callable[[], object], grad_scale: float | None = None
    ) -> None:
        """As ``step_zero12``. DeepSpeed gives a ``grad_scale`` for fp32 gradients that it has left unscaled."""
        master = optimizer.fp32_partitioned_groups_flat[sub_group]
        settings = self._adam.param_groups[optimizer.sub_group_to_group_id[sub_group]]
        factor = self.gradients.prepare(master, optimizer.fp16_groups[sub_group])
        scale = factor if grad_scale is None else grad_scale
        self._pin_moments(master)
        self._step(master, settings, optimizer.fp16_partitioned_groups_flat[sub_group].data, scale, stock_step)

    def wrap_gradient_views(self, optimizer: Any) -> None:
        """Call whenever DeepSpeed has made its views of the gradients."""
        for group, master in enumerate(optimizer.single_partition_of_fp32_groups):
            views = optimizer.offload_gradient_dict[group]
            optimizer.offload_gradient_dict[group] = GradientFragments(views, master, self.gradients)

    def _step(
        self, master: Any, settings: Any, weights: torch.Tensor, scale: float, stock_step: Callable[[], object]
    ) -> None:
        if (pieces := self._pieces) is None:
            stock_step()
            weights.copy_(master.data)
            self.device_state.note_update(master, 0, 0.0)
            return
        state = self._adam.state[master]
        if not state:
            state["step"] = 0
            state.update((name, pinned.zeros(master.numel(), master.dtype, self._is_pinned)) for name in MOMENTS)
        state["step"] += 1
        step = AdamStep.of_group(settings, int(state["step"]))
        kept = self.device_state.check_partition(master)
        weight, *moments = kept.on_host if kept else [master.data, *(state[name].data for name in MOMENTS)]
        tensors, start = AdamTensors(weight, master.grad.data, *moments), time.perf_counter()
        # As the closure of a step with no weights, so that schedulers and profilers see a step.
        groups, self._adam.param_groups = self._adam.param_groups, []
        try:
            chunks = self._adam.step(lambda: pieces.step(step, tensors, scale, weights, kept))
        finally:
            self._adam.param_groups = groups
        self.device_state.note_update(master, chunks, time.perf_counter() - start)

    def _pin_moments(self, master: Any) -> bool:
        """Pins moments that were loaded from a checkpoint. Returns whether any has moved."""
        state, has_moved = self._adam.state.get(master), False
        is_on_host = self.device_state.check_partition(master) is None
        may_pin = state and is_on_host and self._is_pinned and get_accelerator().is_pinned(master.data)
        for moment in map(state.get, MOMENTS) if may_pin else ():
            if pinned.is_worth_pinning(moment.nbytes) and not get_accelerator().is_pinned(moment):
                moment.data, has_moved = pinned.pin(moment), True
                self._is_pinned &= get_accelerator().is_pinned(moment)  # else the driver has refused
        return has_moved

    def _notice_a_step(self) -> None:
        if not self.is_stepping and any(group["params"] for group in self._adam.param_groups):
            self._leave_to_adam()

    def _leave_to_adam(self) -> None:
        if self._pieces is not None:
            announce("the offloaded update is left to the optimizer, because the script hooks, calls or replaces it")
            self._pieces = None
            self.device_state.shrink(0)
            self.gradients.upcast()
