# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Works out how much of the ``memory_budget`` is spare, for the batch that is about to run.

Note [The peak without the budget]
    We measure the most that a pass or an update has needed, less what the budget kept during it. That figure never
    falls. The allocator keeps only one peak, so we reset it if the script has raised it between passes, if it is past
    the budget, or if it would hide the peak of a larger pass. The engines of a process share the device, and so the
    peak and the room above it. Nothing is kept until each engine that trains has made two steps, since the first has
    no optimizer state yet.

Note [A larger pass]
    A batch's size is known before its forward. A pass that is larger in any way than those so far is measured, and so
    is one that begins with more in memory. It keeps no activations, which would hide its own need. For the weights and
    the state that stay, we take that need to grow at most with the batch's elements times its length, as attention's
    does, and give back the difference first. A training pass counts as measured only if it has reached its backward,
    and its step has ended.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from deepspeed.accelerator import get_accelerator

from .memory import allocated_bytes, peak_bytes
from .sharded_params import gathered_bytes, is_gathered
from .upstream_types import Zero3Param

_STEPS_TO_MEASURE = 2
_USED_SHARE = 0.99  # of the room, as the allocator rounds sizes up
_MOST_SIZES = 64  # of batches, none of which is larger than another in every way

BatchSize = dict[Hashable, int]
"""Numbers that memory grows with, by name."""

_budgets: weakref.WeakSet["MemoryBudget"] = weakref.WeakSet()


class Spender(Protocol):
    """Something that the budget keeps in memory."""

    def held_bytes(self) -> int: ...

    def read_and_reset_peak(self) -> int:
        """The most that it has held since this was last called."""


@dataclass
class _Pass:
    """What is known of one pass before it has run. See Note [A larger pass]."""

    has_backward: bool = False
    resident: int = 0  # what is in memory as it begins, without what the budgets keep
    size: BatchSize = field(default_factory=dict)
    growth: float = 1.0  # of its size over the measured ones
    is_being_measured: bool = False


def size_of_batch(arguments: Any, path: tuple[Hashable, ...] = ()) -> BatchSize:
    """Its tensors, counts and flags, by their places among the ``arguments``. Either dimension may be the length."""
    if isinstance(arguments, torch.Tensor):
        length = max(arguments.shape[:2]) if arguments.dim() > 1 and not arguments.is_nested else 1
        return {(path, "elements"): arguments.numel(), (path, "elements times length"): arguments.numel() * length}
    if isinstance(arguments, int):
        is_a_count = arguments > 0 and not isinstance(arguments, bool)  # 0 often stands for "all"
        return {path: arguments} if is_a_count else {(path, arguments): 1}
    size: BatchSize = {}
    if isinstance(arguments, Mapping | list | tuple):
        for key, item in arguments.items() if isinstance(arguments, Mapping) else enumerate(arguments):
            size |= size_of_batch(item, (*path, key))
    return size


class MemoryBudget:
    """One engine's measure of its own peak, and so of the memory that is spare."""

    def __init__(self, nbytes: int, trains: bool) -> None:
        self.nbytes = nbytes
        self.spenders: weakref.WeakSet[Spender] = weakref.WeakSet()
        self.bytes_for_weights = 0  # that the ranks have agreed to fill with gathered weights
        self.bytes_for_optimizer_state = 0  # of an offloaded optimizer
        self.reserved_for_activations = 0  # of the room, where they save more time than weights would
        self.drop_optimizer_state: Callable[[], None] = lambda: None
        self._trains = trains
        self._steps_to_go = _STEPS_TO_MEASURE * trains
        self._own_peak = 0
        self._peak_seen: int | None = None
        self._is_measuring = False
        self._pass = self._training_pass = _Pass()  # the latest, and the latest that will have a backward
        self._passes_of_this_step: list[_Pass] = []  # that are being measured
        self._measured_sizes: deque[BatchSize] = deque(maxlen=_MOST_SIZES)
        self._measured_resident = 0
        _budgets.add(self)

    @property
    def is_in_a_larger_pass(self) -> bool:
        """See Note [A larger pass]."""
        return self._pass.is_being_measured

    def begin_pass(self, is_typical: bool = True) -> None:
        """See Note [The peak without the budget]."""
        if (peak := peak_bytes()) != self._peak_seen or peak > self.nbytes:
            get_accelerator().reset_peak_memory_stats()
        self._is_measuring = is_typical

    def expect(self, size: BatchSize) -> None:
        """Call before a pass that has a batch of this size."""
        if self._pass.is_being_measured and self._is_measuring and not self._pass.has_backward:
            self._count_as_measured(self._pass)
        resident = allocated_bytes()[0] - sum(each.held_bytes() for budget in _budgets for each in budget.spenders)
        self._pass = _Pass(self._trains and torch.is_grad_enabled(), resident)
        if self._pass.has_backward:
            self._training_pass = self._pass
        if resident - self._measured_resident > (1 - _USED_SHARE) * self.nbytes:
            self._measure_this_pass()
        self.expect_also(size | {"needs gradients": torch.is_grad_enabled()})

    def expect_also(self, size: BatchSize) -> None:
        """Call when the pass has found out more of its size."""
        known = self._pass.size
        if larger := {name: number for name, number in size.items() if number > known.get(name, 0)}:
            known.update(larger)
            growth = min((_growth(known, measured) for measured in self._measured_sizes), default=math.inf)
            self._pass.growth = max(1.0, growth)
            if growth > 1:
                self._measure_this_pass()

    def begin_backward(self) -> None:
        if self._training_pass.is_being_measured and self._training_pass not in self._passes_of_this_step[-1:]:
            self._passes_of_this_step.append(self._training_pass)

    def measure(self) -> None:
        """Call when a pass or an update has ended."""
        peak, kept = peak_bytes(), sum(each.read_and_reset_peak() for b in _budgets for each in b.spenders)
        if self._is_measuring and peak != self._peak_seen:
            self._own_peak = max(self._own_peak, peak - kept)
        for budget in _budgets:
            budget._peak_seen = peak if self._is_measuring else None

    def forget_peak(self) -> None:
        """Call when the peak so far would hide or distort what is measured next."""
        get_accelerator().reset_peak_memory_stats()
        self._peak_seen = None
        for spender in [each for budget in _budgets for each in budget.spenders]:
            spender.read_and_reset_peak()

    def end_step(self) -> None:
        self.measure()
        self._steps_to_go = max(0, self._steps_to_go - 1)
        while self._passes_of_this_step:
            self._count_as_measured(self._passes_of_this_step.pop())
        self._pass = self._training_pass = _Pass()

    def shortfall(self) -> int:
        """How far the job goes over the budget with nothing kept."""
        return max(0, _measured_peak() - self.nbytes)

    def room(self) -> int:
        """For all that this engine keeps in this pass."""
        needed, resident, growth = _measured_peak(), self._pass.resident, self._pass.growth
        if not needed or math.isinf(growth) or any(budget._steps_to_go for budget in _budgets):
            return 0
        needed += max(0, resident - self._measured_resident)
        needed += int(max(0, needed - resident) * (growth - 1))
        taken = sum(budget._taken_bytes() for budget in _budgets if budget is not self)
        return max(0, int(_USED_SHARE * (self.nbytes - needed - taken)))

    def _taken_bytes(self) -> int:
        return max(self.bytes_for_weights, sum(each.held_bytes() for each in self.spenders))

    def _measure_this_pass(self) -> None:
        if not self._pass.is_being_measured:
            for other in set(_budgets) - {self}:  # whose state can't wait for their own next pass
                other.drop_optimizer_state()
            self.forget_peak()
            self._pass.is_being_measured = True

    def _count_as_measured(self, done: _Pass) -> None:
        if done.has_backward or not self._trains:
            self._measured_resident = max(self._measured_resident, done.resident)
        if done.growth > 1:
            for smaller in [size for size in self._measured_sizes if _growth(size, done.size) <= 1]:
                self._measured_sizes.remove(smaller)
            self._measured_sizes.append(done.size)


def make_room_to_gather(params: Iterable[Zero3Param]) -> None:
    """Call before DeepSpeed gathers these for the script, which may gather a whole model to generate with it."""
    if _budgets:
        needed = allocated_bytes()[0] + sum(gathered_bytes(param) for param in params if not is_gathered(param))
        for budget in _budgets:
            if needed > _USED_SHARE * budget.nbytes:
                budget.drop_optimizer_state()


def _measured_peak() -> int:
    return max(budget._own_peak for budget in _budgets)


def _growth(size: BatchSize, measured: BatchSize) -> float:
    ratios = (number / measured[name] if measured.get(name) else math.inf for name, number in size.items())
    return max(ratios, default=1.0)
