# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Works out how much of the ``memory_budget`` is left for cached weights.

Note [The peak without the cache]
    We measure the most that a pass or an update has needed, less the weights that were cached during it. That figure
    never falls. The allocator keeps only one peak, so we reset it where it belongs to no pass, or is past the budget.
    The engines of a process share the device, and so the peak and the room above it. Nothing is cached until each
    engine that trains has made two steps, since the first has no optimizer state yet.
"""

import weakref
from collections.abc import Sequence

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import logger

from ..common.memory import peak_bytes
from ..common.rank_sync import RankSync
from ..common.settings import BLOCK
from ..common.sharded_params import gathered_bytes
from ..common.upstream_types import Zero3Param
from .param import ParamStates, State

_STEPS_TO_MEASURE = 2
_USED_SHARE = 0.99  # of the room, as the allocator rounds sizes up

_budgets: weakref.WeakSet["MemoryBudget"] = weakref.WeakSet()


class MemoryBudget:
    """One engine's measure of its own peak, and so of the memory that is left for gathered weights."""

    def __init__(self, nbytes: int, ranks: RankSync, states: ParamStates, trains: bool) -> None:
        self.nbytes = nbytes
        self._ranks = ranks
        self._states = states
        self._steps_to_go = _STEPS_TO_MEASURE * trains
        self._own_peak = self._chosen_bytes = 0
        self._peak_seen: int | None = None
        self._is_measuring = self._warned = False
        _budgets.add(self)

    def begin_pass(self, is_typical: bool) -> None:
        """See Note [The peak without the cache]."""
        if (peak := peak_bytes()) != self._peak_seen or peak > self.nbytes:
            get_accelerator().reset_peak_memory_stats()
        self._is_measuring = is_typical

    def measure(self) -> None:
        """Call when a pass or an update has released its weights."""
        peak = peak_bytes()
        if self._is_measuring and peak != self._peak_seen:
            self._own_peak = max(self._own_peak, peak - sum(budget._cached_bytes() for budget in _budgets))
        for budget in _budgets:
            budget._peak_seen = peak if self._is_measuring else None

    def end_step(self) -> None:
        self.measure()
        self._steps_to_go = max(0, self._steps_to_go - 1)

    def choose(self, candidates: Sequence[Zero3Param]) -> set[int]:
        """Every rank calls this, with the same weights in the order of their worth, and gets the same to cache."""
        needed = max(budget._own_peak for budget in _budgets)
        room = self.nbytes - needed - sum(budget._chosen_bytes for budget in _budgets if budget is not self)
        is_known = needed and not any(budget._steps_to_go for budget in _budgets)
        room, spare = self._ranks.min([room * bool(is_known), self.nbytes - needed])
        if spare < 0 and not self._warned and dist.get_rank() == 0:
            self._warned = True
            logger.warning(
                f"{BLOCK}.memory_budget is {self.nbytes / 1e9:.3g} GB, and this job needs {-spare / 1e9:.3g} GB more "
                "with no weight kept gathered. It keeps none."
            )
        chosen, self._chosen_bytes = set(), 0
        for param in candidates:
            if (with_it := self._chosen_bytes + gathered_bytes(param)) <= _USED_SHARE * room:
                chosen.add(param.ds_id)
                self._chosen_bytes = with_it
        return chosen

    def _cached_bytes(self) -> int:
        return sum(map(gathered_bytes, self._states.having(State.CACHED)))
