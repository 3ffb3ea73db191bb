# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Works out how much of the ``memory_budget`` is spare, for the batch that is about to run.

Note [The peak without the budget]
    We measure the most that a pass or an update has needed, less what the budget kept during it. That figure never
    falls. The allocator keeps only one peak, so we reset it where it belongs to no pass, is past the budget, or would
    hide the peak of a larger batch. The engines of a process share the device, and so the peak and the room above it.
    Nothing is kept until each engine that trains has made two steps, since the first has no optimizer state yet.

Note [A larger batch]
    A batch's size is known before its forward. Memory grows at most with its elements times its length, as attention's
    does. For a batch that is larger than any so far, we scale the measured need by that much, and give back the
    difference before the pass can want it. Likewise if more is in memory as a step begins than in any that was
    measured.
"""

import math
import weakref
from collections import deque
from collections.abc import Hashable, Iterable
from typing import Protocol

import torch
from deepspeed.accelerator import get_accelerator

from .memory import allocated_bytes, peak_bytes

_STEPS_TO_MEASURE = 2
_USED_SHARE = 0.99  # of the room, as the allocator rounds sizes up
_NEEDS_GRADIENTS = "needs gradients"
_MOST_SIZES = 64  # of batches, none of which is larger than another in every way

BatchSize = dict[Hashable, int]
"""Numbers that memory grows with, by name."""

_budgets: weakref.WeakSet["MemoryBudget"] = weakref.WeakSet()


class Spender(Protocol):
    """Something that the budget keeps in memory."""

    def held_bytes(self) -> int: ...

    def take_most_held_bytes(self) -> int:
        """The most that it has held since this was last asked."""


def size_of_batch(tensors: Iterable[tuple[Hashable, torch.Tensor]]) -> BatchSize:
    """Takes tensors with their names. A tensor's length is its second dimension."""
    size: BatchSize = {}
    for name, tensor in tensors:
        numel = tensor.numel()
        size[name, "elements"] = numel
        size[name, "elements times length"] = numel * (
            tensor.size(1) if tensor.dim() > 1 and not tensor.is_nested else 1
        )
    return size


class MemoryBudget:
    """One engine's measure of its own peak, and so of the memory that is spare."""

    def __init__(self, nbytes: int, trains: bool) -> None:
        self.nbytes = nbytes
        self.spenders: weakref.WeakSet[Spender] = weakref.WeakSet()
        self.bytes_for_weights = 0  # that the ranks have agreed to fill with gathered weights
        self.bytes_before_weights = 0  # that a better use comes first for
        self._trains = trains
        self._steps_to_go = _STEPS_TO_MEASURE * trains
        self._own_peak = 0
        self._peak_seen: int | None = None
        self._is_measuring = False
        self._measured_sizes: deque[BatchSize] = deque(maxlen=_MOST_SIZES)
        self._larger_sizes: deque[BatchSize] = deque(maxlen=_MOST_SIZES)  # which count once their step has ended
        self._size: BatchSize = {}
        self._growth = 1.0  # of this pass's size over the measured ones
        self._resident = self._resident_of_step = self._measured_resident = 0  # as a pass or a step began
        self._is_measuring_resident = False
        _budgets.add(self)

    def begin_pass(self, is_typical: bool = True) -> None:
        """See Note [The peak without the budget]."""
        if (peak := peak_bytes()) != self._peak_seen or peak > self.nbytes:
            get_accelerator().reset_peak_memory_stats()
        self._is_measuring = is_typical

    def begin_step(self) -> None:
        """Call before a step's first pass."""
        self._resident_of_step = _resident_bytes()
        if self._resident_of_step - self._measured_resident > (1 - _USED_SHARE) * self.nbytes:
            self._measure_anew()
            self._is_measuring_resident = True

    def expect(self, size: BatchSize) -> None:
        """Call before a pass that has a batch of this size."""
        if self._growth > 1 and not (self._trains and self._size.get(_NEEDS_GRADIENTS)):  # that pass had no backward
            self._accept(self._size)
        self._size, self._growth, self._resident = {}, 1.0, _resident_bytes()
        self.expect_also(size | {_NEEDS_GRADIENTS: torch.is_grad_enabled()})

    def expect_also(self, size: BatchSize) -> None:
        """Call when the pass has found out more of its size. See Note [A larger batch]."""
        if all(number <= self._size.get(name, 0) for name, number in size.items()):
            return
        self._size.update({name: max(number, self._size.get(name, 0)) for name, number in size.items()})
        growth = min((_growth(self._size, measured) for measured in self._measured_sizes), default=math.inf)
        if growth > 1 and self._growth == 1:
            self._measure_anew()
            self._larger_sizes.append(self._size)
        self._growth = max(self._growth, growth)

    def measure(self) -> None:
        """Call when a pass or an update has ended."""
        peak, kept = peak_bytes(), sum(each.take_most_held_bytes() for b in _budgets for each in b.spenders)
        if self._is_measuring and peak != self._peak_seen:
            self._own_peak = max(self._own_peak, peak - kept)
        for budget in _budgets:
            budget._peak_seen = peak if self._is_measuring else None

    def end_step(self) -> None:
        self.measure()
        self._steps_to_go = max(0, self._steps_to_go - 1)
        while self._larger_sizes:
            self._accept(self._larger_sizes.pop())
        if self._is_measuring_resident:
            self._measured_resident, self._is_measuring_resident = self._resident_of_step, False
        self._size, self._growth = {}, 1.0

    def shortfall(self) -> int:
        """How far the job goes over the budget with nothing kept."""
        return max(0, _measured_peak() - self.nbytes)

    def room(self) -> int:
        """For all that this engine keeps in this pass."""
        needed = _measured_peak()
        if not needed or math.isinf(self._growth) or any(budget._steps_to_go for budget in _budgets):
            return 0
        needed += max(0, self._resident_of_step - self._measured_resident)
        needed += int(max(0, needed - self._resident) * (self._growth - 1))
        taken = sum(budget._taken_bytes() for budget in _budgets if budget is not self)
        return max(0, int(_USED_SHARE * (self.nbytes - needed - taken)))

    def _taken_bytes(self) -> int:
        return max(self.bytes_for_weights, sum(each.held_bytes() for each in self.spenders))

    def _measure_anew(self) -> None:
        get_accelerator().reset_peak_memory_stats()
        self._peak_seen = None

    def _accept(self, size: BatchSize) -> None:
        for smaller in [measured for measured in self._measured_sizes if _growth(measured, size) <= 1]:
            self._measured_sizes.remove(smaller)
        self._measured_sizes.append(size)


def _resident_bytes() -> int:
    """What is in memory now, without what the budgets keep."""
    return allocated_bytes()[0] - sum(each.held_bytes() for budget in _budgets for each in budget.spenders)


def _measured_peak() -> int:
    return max(budget._own_peak for budget in _budgets)


def _growth(size: BatchSize, measured: BatchSize) -> float:
    ratios = (number / measured[name] if measured.get(name) else math.inf for name, number in size.items() if number)
    return max(ratios, default=1.0)
