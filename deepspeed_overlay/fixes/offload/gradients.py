# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps an offloaded optimizer's gradients on the host in the dtype in which they were accumulated.

Note [16-bit gradients]
    DeepSpeed upcasts a 16-bit gradient to fp32 before it crosses to the host, which adds nothing to it. So the
    ``.grad`` of each master partition is pointed at the 16-bit buffer in which the micro-batches accumulate, and the
    update upcasts and scales it piece by piece. On stock a script can compute with that gradient in fp32, finds it
    scaled after a step, and can zero it without losing the sum so far. So the first time that a script uses a
    gradient, even in the middle of backward, all of them go back to fp32 for good. ``safe_get_*`` and ``safe_set_*``
    tell us of that, and so does a class that each ``.grad`` has until then. That class is switched off around
    DeepSpeed's own uses.

Note [Zeroing later]
    After a step, ZeRO-1/2 zeroes its gradients on the host, which takes a tenth of the step. The next backward
    overwrites nearly all of them, so at its end we zero only those of the weights that got no gradient. Until then the
    buffer holds the last step's gradients, which no script may see. So they are zeroed at once if the script uses
    the buffer, or if the next backward will add to sums on the device.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from ..common import upstream_state
from ..common.torch_private import version_of, without_subclasses
from ..guards.operations import name_of_operation, operands_touched
from . import pinned
from .device_sums import DeviceSums, part_of, zero3_adds_to

_METADATA_CALLS = "data_ptr", "is_pinned"


class _In16Bits(torch.Tensor):
    """The class of a master partition's ``.grad`` while that is the accumulation buffer."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for operand in () if name_of_operation(func) in _METADATA_CALLS else operands_touched(func, args, kwargs):
            if type(operand) is _In16Bits and (owner := vars(operand)["ds_owner"]()) and not owner.is_stepping:
                owner.upcast()
        with without_subclasses():
            return func(*args, **(kwargs or {}))


def on_16_bit_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function whose use of a master partition's ``.grad`` is DeepSpeed's own, and not a script's."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with without_subclasses():
            return function(*args, **kwargs)

    return call


class HostGradients:
    """The gradients of one optimizer's master partitions, and the factor by which the latest step scales them."""

    def __init__(
        self, optimizer: Any, buffers: Mapping[Any, torch.Tensor], is_pinned: bool, sums: DeviceSums, copies: Any
    ) -> None:
        """``buffers`` has the 16-bit accumulation buffer of each master partition that has one.

        ``copies`` is ZeRO-1/2's ``HostCopies``, whose thread writes to those buffers. Under ZeRO-3 it is None.
        """
        self._optimizer, self._buffers, self._sums, self._copies = optimizer, dict(buffers), sums, copies
        self._upcast_in_this_step: set[Any] = set()  # the master partitions
        self._is_pinned = is_pinned
        self.is_stepping = False
        self._factor = 1.0
        self._versions_at_step: list[int] = []
        self._await_zeroing = False  # Note [Zeroing later]
        for master, buffer in buffers.items():
            master.grad.data = buffer
            master.grad.__class__, master.grad.ds_owner = _In16Bits, weakref.ref(self)

    def is_zero3_buffer(self, sub_group: int) -> bool:
        """Whether this gradient is the accumulation buffer itself, so that DeepSpeed needn't copy one to the other."""
        master = self._optimizer.fp32_partitioned_groups_flat[sub_group]
        return master in self._buffers and zero3_adds_to(self._optimizer, sub_group, master.grad)

    def scale(self, gradient: torch.Tensor, scale_in_place: Callable[[], object]) -> None:
        """``scale_in_place`` is DeepSpeed's unscaling and clipping.

        A 16-bit gradient is replaced by ``[1.0]`` meanwhile, from which the factor is then read.
        """
        if gradient.dtype is torch.float32:
            scale_in_place()
            return
        buffer, gradient.data = gradient.data, torch.ones(1, dtype=torch.float32, device="cpu")
        try:
            scale_in_place()
            self._factor = gradient.item()
        finally:
            gradient.data = buffer

    def prepare(self, master: Any, params: Iterable[Any]) -> float:
        """Returns the factor by which the update has yet to multiply the gradient of this partition of ``params``.

        If a script calls the optimizer's own ``step`` in the middle of an accumulation, DeepSpeed has neither checked
        the unfinished sums for overflow nor counted them in the norm. They are left out, as on stock.
        """
        finished = self._optimizer.norm_for_param_grads  # only a step's last backward takes a gradient's norm
        was_upcast_unfinished = master in self._upcast_in_this_step and not finished
        if master not in self._buffers and not was_upcast_unfinished:
            return 1.0
        _zero_all_but(finished, self._optimizer, master, params)
        return self._factor if master in self._buffers else 1.0

    def begin_zero12_backward(self) -> None:
        """A script may run further micro-batches after a step's last backward, and then step.

        Stock adds those up apart from the gradient that the step applies, which takes two buffers.
        """
        if self._sums.held_bytes():
            self._zero_old_gradients()
        if self._optimizer.norm_for_param_grads and not upstream_state.at_boundary(self._optimizer):
            self.upcast()

    def has_zero12_sum(self, param: Any) -> bool:
        """Whether DeepSpeed has sent this weight's sum to the accumulation buffer, and that is the gradient itself."""
        number = self._optimizer.get_param_id(param)
        is_on_host = bool(self._buffers) and not self._sums.is_on_device(self._optimizer.grad_position[number][0])
        return is_on_host and upstream_state.is_in_the_accumulator(self._optimizer, number)

    def end_zero12_backward(self) -> None:
        """Call once DeepSpeed has taken its gradients. A later backward would replace their norms."""
        note_overflow(self._optimizer)
        self._zero_old_gradients()

    def put_off_zeroing(self) -> bool:
        """Returns whether ZeRO-1/2 may leave the gradients as they are after this step. See Note [Zeroing later]."""
        is_zeroed_on_stock = upstream_state.ids_with_host_sums(self._optimizer) is not None
        self._await_zeroing = self.is_stepping and is_zeroed_on_stock and bool(self._buffers)
        return self._await_zeroing

    def begin_step(self) -> None:
        self._sums.begin_step()
        self._factor, self.is_stepping = 1.0, True

    def end_step(self) -> None:
        self._versions_at_step, self.is_stepping = self._versions(), False
        self._upcast_in_this_step.clear()

    def upcast(self) -> None:
        """Call before a script uses a gradient. See Note [16-bit gradients]."""
        if self._copies is not None:
            self._copies.wait()
        if not self._buffers:
            return
        get_accelerator().synchronize()  # the last gradients may still be on their way
        self._zero_old_gradients()
        self._sums.stay_on_the_host()
        # If nothing has been written since the step, these are its gradients, which stock leaves scaled.
        factor = self._factor if self._versions() == self._versions_at_step else 1.0
        for master, buffer in list(self._buffers.items()):
            with torch.inference_mode(False):  # training goes on to write to it
                master.grad.data = pinned.zeros(len(buffer), torch.float32, self._is_pinned).copy_(buffer).mul_(factor)
            master.grad.__class__ = torch.Tensor
            del self._buffers[master], master.grad.ds_owner
            self._upcast_in_this_step.add(master)

    def _zero_old_gradients(self) -> None:
        """Does the zeroing that was put off, for the weights that have had no gradient since."""
        if self._await_zeroing:
            self._await_zeroing, written = False, upstream_state.ids_with_host_sums(self._optimizer) or ()
            for master, params in zip(self._buffers, self._optimizer.params_in_partition, strict=True):
                _zero_all_but(written, self._optimizer, master, params)

    def _versions(self) -> list[int]:
        return [version_of(tensor) for master, buffer in self._buffers.items() for tensor in (master.grad, buffer)]


@on_16_bit_gradients
def _zero_all_but(param_ids: Collection[int], optimizer: Any, master: Any, params: Iterable[Any]) -> None:
    """``params`` are the weights of this master partition."""
    for param in params:
        if optimizer.get_param_id(param) not in param_ids:
            part_of(optimizer, param, master.grad).zero_()


def note_overflow(optimizer: Any) -> None:
    """Stands for ZeRO-1/2's check of each offloaded gradient, which takes 13 kernels and makes the host wait.

    The norms are in a wider dtype, so a norm is finite exactly if its gradient is.
    """
    if norms := list(optimizer.norm_for_param_grads.values()):
        optimizer.local_overflow |= not torch.stack([norm.to(norms[0].device) for norm in norms]).isfinite().all()


class GradientFragments(list[slice]):
    """Stands in for DeepSpeed's views of a ZeRO-1/2 partition's gradient, through which a script reads and sets it."""

    def __init__(self, views: Iterable[torch.Tensor], master: Any, gradients: HostGradients) -> None:
        super().__init__(slice(view.storage_offset(), view.storage_offset() + view.numel()) for view in views)
        self._master = master
        self._gradients = weakref.ref(gradients)  # a weight refers to this list, and doesn't keep its optimizer

    def __getitem__(self, index: Any) -> Any:
        if (gradients := self._gradients()) is not None:
            gradients.upcast()
        return self._master.grad[super().__getitem__(index)]


def without_gradient(master: torch.Tensor) -> torch.Tensor:
    """For a state dict. ``copy.deepcopy`` refuses a tensor whose gradient has another dtype."""
    alias = master.detach().requires_grad_(master.requires_grad)
    vars(alias).update(vars(master))
    return alias
