# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps gathered ZeRO-3 weights between their uses, as far as the ``memory_budget`` has room for them.

A cached weight is private, so a script finds what it would find on stock. See Note [Private copies]. Any rank may lose
its copy, or find that the shard has changed. Each pass begins by dropping such weights on all ranks.
"""

from collections.abc import Collection, Sequence
from typing import Any

from ..common import upstream_state
from ..common.memory_budget import MemoryBudget
from ..common.rank_sync import RankSync
from ..common.sharded_params import gathered_bytes
from ..common.upstream_types import Zero3Param
from ..guards.shard_writes import differ_from_their_shards
from .param import ParamStates, State, evict
from .registry import ParamRegistry


class ParamCache:
    """The gathered weights that one engine's memory budget keeps."""

    def __init__(
        self,
        params: ParamRegistry,
        states: ParamStates,
        ranks: RankSync,
        budget_bytes: int,
        outlier_bytes: int,
        trains: bool,
    ) -> None:
        self.budget = MemoryBudget(budget_bytes, trains)
        self.budget.spenders.add(self)
        self._ranks = ranks
        self._params = params
        self._states = states
        self._outlier_bytes = outlier_bytes
        self._fetches: Sequence[Sequence[int]] = ()
        self._candidates: list[Zero3Param] = []  # the weights of those fetches, the most worth caching first
        self._about_to_change: set[int] | None = None  # while a step begins, the weights that it will update

    def begin_pass(self) -> set[int]:
        """Returns the weights that no rank may go on using, because this rank's copy is lost or stale."""
        self.budget.begin_pass(is_typical=not any(map(upstream_state.held_by_user, self._params.values())))
        copies = [(param, param.ds_gathered.private_copy) for param in self._states.having(State.CACHED)]
        evict(differ_from_their_shards(copies, self._outlier_bytes // 4))  # in less memory than the pass will need
        intact = (*self._states.having(State.CACHED), *self._states.having(State.KEPT))  # the latter are watched
        return self._states.cached_ids - {param.ds_id for param in intact}

    def choose(self, fetches: Sequence[Sequence[int]], excluded: Collection[int]) -> None:
        """Every rank calls this as a pass begins, with the weights of each planned fetch."""
        if fetches is not self._fetches:
            self._fetches, self._candidates = fetches, self._by_worth(fetches)
        for_other_uses = self.budget.reserved_for_activations + self.budget.bytes_for_optimizer_state
        (room,) = self._ranks.min([self.budget.room() - for_other_uses])
        chosen, self.budget.bytes_for_weights = set(), 0
        for param in self._candidates:
            if (with_it := self.budget.bytes_for_weights + gathered_bytes(param)) <= room:
                chosen.add(param.ds_id)
                self.budget.bytes_for_weights = with_it
        cached_ids = self._states.cached_ids = chosen.difference(excluded)
        evict(param for param in self._states.having(State.CACHED) if param.ds_id not in cached_ids)

    def missing_bytes(self) -> int:
        """Of the weights that more room would keep."""
        return sum(map(gathered_bytes, self._candidates)) - self.budget.bytes_for_weights

    def held_bytes(self) -> int:
        return sum(map(gathered_bytes, self._states.having(State.CACHED)))

    def read_and_reset_peak(self) -> int:
        """The cache only grows during a pass. Without it, a larger pass would hold some of these weights anyway."""
        if not self.budget.is_in_a_larger_pass:
            return self.held_bytes()
        in_use_and_prefetched = max(map(gathered_bytes, self._candidates), default=0) + 2 * self._outlier_bytes
        return max(0, self.held_bytes() - in_use_and_prefetched)

    def begin_step(self, optimizer: Any) -> None:
        self._about_to_change = {param.ds_id for group in optimizer.fp16_groups for param in group}

    def release(self) -> None:
        """Drops every copy. If DeepSpeed only releases weights because it steps, the frozen weights stay."""
        changing, self._about_to_change = self._about_to_change, None
        evict(param for param in self._states.having(State.CACHED) if changing is None or param.ds_id in changing)

    def _by_worth(self, fetches: Sequence[Sequence[int]]) -> list[Zero3Param]:
        """Frozen weights come first, since they save the most gathers, and then outliers, which nothing overlaps.

        The rest are sorted by the reversed bits of their fetch's index. Any number of them then lie evenly over the
        model, so that the remaining gathers still run under compute.
        """
        keys: dict[int, tuple[bool, bool, str]] = {}
        for index, ids in enumerate(fetches):
            for param in map(self._params.__getitem__, ids):
                if not param.ds_persist and param.ds_id not in keys:
                    is_ordinary = gathered_bytes(param) <= self._outlier_bytes
                    keys[param.ds_id] = param.requires_grad, is_ordinary, f"{index:032b}"[::-1]
        return [self._params[ds_id] for ds_id in sorted(keys, key=keys.__getitem__)]
