# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""DeepSpeedCPUAdam's step on a piece of a partition, with its own bits, on the CPU or on the device.

A kernel here is an instance of the C++ class in which DeepSpeed makes that step.

Note [The same bits on the device]
    The vector code of DeepSpeed's kernel uses only operations that are correctly rounded: multiply, fused
    multiply-add, square root and divide. torch's ``add`` with an ``alpha`` is a fused multiply-add, so
    ``step_in_torch`` can make the same operations in the same order. No library promises that, so each update checks
    it on a few numbers.

Note [Powers of the betas]
    The kernel keeps the powers of the betas as state. It multiplies them up from one step to the next, and otherwise
    computes them anew, which rounds differently. So its bits depend on the calls that it has had. Each piece therefore
    has a kernel of its own, which gets exactly the calls that DeepSpeed would make on whole partitions.
"""

import weakref
from typing import Any, NamedTuple

import torch
from numpy import float32, sqrt

from ..common import upstream_state


class AdamStep(NamedTuple):
    """The settings of one step for one parameter group, in the order in which DeepSpeed's kernel takes them."""

    number: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    bias_correction: bool

    @classmethod
    def of_group(cls, group: dict[str, Any], number: int) -> "AdamStep":
        rates = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
        lr, beta1, beta2, eps, weight_decay = (float(float32(float(rate))) for rate in rates)
        return cls(number, lr, beta1, beta2, eps, weight_decay, group["bias_correction"])


class AdamTensors(NamedTuple):
    """What a step reads and writes for some weights, in the order in which DeepSpeed's kernel takes it."""

    master: torch.Tensor
    gradient: torch.Tensor
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor

    def piece(self, span: slice) -> "AdamTensors":
        return AdamTensors(*[tensor[span] for tensor in self])


class CpuKernels:
    """The optimizer's own kernel, and one more for each piece. See Note [Powers of the betas]."""

    def __init__(self, adam: Any, count: int) -> None:
        self._op, self._own_id, first = adam.ds_opt_adam, adam.opt_id, type(adam).optimizer_id
        type(adam).optimizer_id += count
        self._ids = range(first, first + count)
        self._next = 0
        for kernel in self._ids:  # the rates and betas come with each step
            self._op.create_adam(kernel, 0.0, 0.0, 0.0, 0.0, 0.0, adam.adam_w_mode, False)
        weakref.finalize(self, _destroy, self._op, self._ids).atexit = False

    def begin_partition(self, step: AdamStep, sample: AdamTensors) -> None:
        """Steps ``sample`` in the optimizer's own kernel, so that its powers are current if Adam steps again."""
        self._next = 0
        self._op.adam_update(self._own_id, *step, *sample)

    def step_piece(self, step: AdamStep, piece: AdamTensors) -> None:
        self._op.adam_update(self._ids[self._next], *step, *piece)
        self._next += 1

    def end_partition(self, step: AdamStep) -> None:
        nothing = AdamTensors(*[torch.empty(0, dtype=torch.float32, device="cpu")] * 4)
        while self._next < len(self._ids):
            self.step_piece(step, nothing)


def _destroy(op: Any, ids: range) -> None:
    for kernel in ids:
        op.destroy_adam(kernel)


class BiasCorrection(NamedTuple):
    """The two numbers that DeepSpeed's kernel derives from the powers of the betas."""

    step_size: float
    root_factor: float  # multiplies the root of the second moment


class BetaPowers:
    """A copy of the powers that DeepSpeed's kernel keeps to itself. See Note [Powers of the betas]."""

    def __init__(self) -> None:
        self._number, self._betas, self._powers = 0, (0.0, 0.0), (float32(1), float32(1))

    def advance(self, step: AdamStep) -> BiasCorrection:
        """Call once for each call of the kernel."""
        betas = (step.beta1, step.beta2)
        steps_made = step.number - self._number if betas == self._betas else None
        if steps_made == 1:
            self._powers = (self._powers[0] * float32(step.beta1), self._powers[1] * float32(step.beta2))
        elif steps_made != 0 or upstream_state.ADAM_RECOMPUTES_A_REPEATED_STEP:
            self._powers = (float32(step.beta1**step.number), float32(step.beta2**step.number))
        self._number, self._betas, one = step.number, betas, float32(1)
        if not step.bias_correction:
            return BiasCorrection(-step.lr, 1.0)
        return BiasCorrection(
            float(float32(-step.lr) / (one - self._powers[0])), float(one / sqrt(one - self._powers[1]))
        )


def step_in_torch(
    step: AdamStep, correction: BiasCorrection, is_adamw: bool, tensors: AdamTensors, scratch: torch.Tensor
) -> None:
    """Overwrites the gradient too. See Note [The same bits on the device]."""
    master, gradient, exp_avg, exp_avg_sq = tensors
    if step.weight_decay > 0 and not is_adamw:
        gradient.add_(master, alpha=step.weight_decay)
    exp_avg.mul_(step.beta1).add_(gradient, alpha=float(float32(1 - step.beta1)))
    exp_avg_sq.mul_(step.beta2).add_(gradient.mul_(gradient), alpha=float(float32(1 - step.beta2)))
    root = torch.sqrt(exp_avg_sq, out=gradient)
    denominator = scratch.fill_(step.eps).add_(root, alpha=correction.root_factor)
    if step.weight_decay > 0 and is_adamw:
        master.add_(master, alpha=float(float32(-step.lr * step.weight_decay)))
    master.add_(torch.div(exp_avg, denominator, out=scratch), alpha=correction.step_size)


def sample_numbers() -> torch.Tensor:
    """The rows of an ``AdamTensors``, from subnormal to large. A weight of zero shows every bit of its update."""
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randn(4, 1024, generator=generator, dtype=torch.float32, device="cpu")
    numbers[1:] *= torch.logspace(-22, 2, 1024, dtype=torch.float32, device="cpu")
    numbers[0, ::2] = 0
    numbers[3].square_()
    return numbers
