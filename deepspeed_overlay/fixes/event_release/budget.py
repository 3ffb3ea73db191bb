# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Spends the memory between a ZeRO-3 job's peak and its ``memory_budget`` on weights that stay gathered.

Note [Lean peak]
    That is the most that a pass or an update has needed, less the weights that were parked in it. It never falls. The
    allocator keeps only one peak, so we reset that where it is of no pass, or past the budget. The engines of a
    process share the device, and so the lean peak and the room. Nothing is kept until each that trains has made two
    steps: the first has no optimizer state yet.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import logger

from ..common.consensus import Consensus
from ..common.memory import device_bytes, peak_bytes
from ..common.settings import BLOCK, Share
from .gather import gathered_bytes

_STEPS_TO_MEASURE = 2
_USED_SHARE = 0.99  # of the room, as the allocator rounds sizes up

_budgets: weakref.WeakSet["MemoryBudget"] = weakref.WeakSet()


def bytes_allowed(budget: int | Share) -> int:
    return int(device_bytes() * budget.fraction) if isinstance(budget, Share) else budget


class MemoryBudget:
    """One engine's measure of its own peak, and so of the memory that is left for gathered weights."""

    def __init__(self, nbytes: int, consensus: Consensus, parked_bytes: Callable[[], int], trains: bool) -> None:
        self.nbytes = nbytes
        self._consensus = consensus
        self._parked_bytes = parked_bytes
        self._steps_to_go = _STEPS_TO_MEASURE * trains
        self._lean = self._kept_bytes = 0
        self._peak_seen: int | None = None
        self._measures = self._warned = False
        _budgets.add(self)

    def begin_pass(self, is_typical: bool) -> None:
        """See Note [Lean peak]."""
        if (peak := peak_bytes()) != self._peak_seen or peak > self.nbytes:
            get_accelerator().reset_peak_memory_stats()
        self._measures = is_typical

    def measure(self) -> None:
        """Call when a pass or an update has released its weights."""
        peak = peak_bytes()
        if self._measures and peak != self._peak_seen:
            self._lean = max(self._lean, peak - sum(budget._parked_bytes() for budget in _budgets))
        for budget in _budgets:
            budget._peak_seen = peak if self._measures else None

    def end_step(self) -> None:
        self.measure()
        self._steps_to_go = max(0, self._steps_to_go - 1)

    def choose(self, candidates: Sequence[Any]) -> set[int]:
        """Every rank calls this, with the same weights in the order of their worth, and gets the same ones to keep."""
        lean = max(budget._lean for budget in _budgets)
        room = self.nbytes - lean - sum(budget._kept_bytes for budget in _budgets if budget is not self)
        is_known = lean and not any(budget._steps_to_go for budget in _budgets)
        room, spare = self._consensus.least([room * bool(is_known), self.nbytes - lean])
        if spare < 0 and not self._warned and dist.get_rank() == 0:
            self._warned = True
            logger.warning(
                f"{BLOCK}.memory_budget is {self.nbytes / 1e9:.3g} GB, and this job needs {-spare / 1e9:.3g} GB more "
                "with no weight kept gathered. It keeps none."
            )
        kept, self._kept_bytes = set(), 0
        for param in candidates:
            if (with_it := self._kept_bytes + gathered_bytes(param)) <= _USED_SHARE * room:
                kept.add(param.ds_id)
                self._kept_bytes = with_it
        return kept


def by_worth(uses: Sequence[Sequence[Any]], outlier_bytes: int) -> list[Any]:
    """Frozen weights save the most gathers, and the largest those that nothing overlaps.

    Any number of the rest lie evenly over the model, so that the remaining gathers still run under compute.
    """
    worth: dict[int, tuple[tuple[bool, bool, str], Any]] = {}
    for place, params in enumerate(uses):
        for param in params:
            if not param.ds_persist and param.ds_id not in worth:
                ordinary = gathered_bytes(param) <= outlier_bytes
                worth[param.ds_id] = (param.requires_grad, ordinary, f"{place:032b}"[::-1]), param
    return [param for _, param in sorted(worth.values(), key=lambda item: item[0])]
