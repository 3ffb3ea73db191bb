# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Parks the ZeRO-3 weights that a memory budget has room for, and drops them. See Note [Parked weights]."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..common import upstream_state
from ..common.consensus import Consensus
from .budget import MemoryBudget, by_worth
from .gather import gathered_bytes
from .shard_watch import differ_from_their_shards
from .weight_states import State, WeightStates, unpark


class Parking:
    """The cache of gathered weights that a memory budget keeps between passes."""

    def __init__(self, weights: WeightStates, budget_bytes: int, consensus: Consensus, trains: bool) -> None:
        self.budget = MemoryBudget(budget_bytes, consensus, self._parked_bytes, trains)
        self._weights = weights
        self._uses: Sequence[Sequence[Any]] = ()
        self._candidates: list[Any] = []
        self._updated: set[int] | None = None  # while a step begins, the weights that it will change

    def begin_pass(self, params: Iterable[Any], outlier_bytes: int) -> set[int]:
        """Returns the weights that no rank may keep using, as this one has lost or outdated its copy."""
        self.budget.begin_pass(is_typical=not any(map(upstream_state.held_by_user, params)))
        parked = self._weights.having(State.PARKED)
        copies = [(param, param.ds_residence.unclaimed) for param in parked]
        unpark(differ_from_their_shards(copies, outlier_bytes // 4))  # in less memory than the pass will need
        intact = (*self._weights.having(State.PARKED), *self._weights.having(State.KEPT))  # the latter are watched
        return self._weights.parks - {param.ds_id for param in intact}

    def choose(self, uses: Sequence[Sequence[Any]], outlier_bytes: int, excluded: Collection[int]) -> None:
        """Every rank calls this as a pass begins, with the plan's uses. They are one object while the plan holds."""
        if uses is not self._uses:
            self._uses, self._candidates = uses, by_worth(uses, outlier_bytes)
        self._weights.parks = self.budget.choose(self._candidates).difference(excluded)
        unpark(param for param in self._weights.having(State.PARKED) if param.ds_id not in self._weights.parks)

    def begin_step(self, optimizer: Any) -> None:
        self._updated = {param.ds_id for group in optimizer.fp16_groups for param in group}

    def hand_back(self) -> None:
        """All of them, unless DeepSpeed only releases weights because it steps."""
        updated, self._updated = self._updated, None
        unpark(param for param in self._weights.having(State.PARKED) if updated is None or param.ds_id in updated)

    def _parked_bytes(self) -> int:
        return sum(map(gathered_bytes, self._weights.having(State.PARKED)))
