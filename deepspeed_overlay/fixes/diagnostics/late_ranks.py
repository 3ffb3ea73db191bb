# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tells waiting for the link from waiting for a late rank, by comparing what the ranks have waited in one step.

In each micro-batch, the rank that has waited least came last, and so has waited only for the link. The other ranks
have waited the rest of their time for that rank. The figures travel through the rendezvous store, so no rank waits for
them.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..common.c10d import own_rank, ranks_of
from ..common.rank_check import rendezvous_store
from ..common.settings import BLOCK


class Blame(NamedTuple):
    """The shares of a step that the mean rank has waited for each reason."""

    link: float
    late: float
    late_rank: int | None  # that accounts for most of ``late``, if one does


def blame(waits: Mapping[int, Sequence[float]]) -> Blame:
    """Takes for each rank the share of the step that it has waited in each micro-batch."""
    if len({len(laps) for laps in waits.values()}) > 1:  # the ranks have made different numbers of forwards
        waits = {rank: [sum(laps)] for rank, laps in waits.items()}
    link, for_rank = 0.0, defaultdict[int, float](float)
    for lap in zip(*waits.values(), strict=True):
        least, last_rank = min(zip(lap, waits, strict=True))
        link += least
        for_rank[last_rank] += sum(lap) / len(lap) - least
    late, worst = sum(for_rank.values()), max(for_rank, key=for_rank.__getitem__)
    return Blame(link, late, worst if for_rank[worst] > 2 / 3 * late else None)


class WaitsOfAllRanks:
    """The keys in the store under which the ranks of one engine's group leave their waits for rank 0."""

    def __init__(self, group: Any, name: str) -> None:
        """``name`` is the same on every rank, and another for each engine and step."""
        self._store = rendezvous_store()
        ranks = ranks_of(group) if self._store is not None else []
        self._keys = {rank: f"{BLOCK}/waits/{name}/{rank}" for rank in ranks} if 0 in ranks else {}
        self.has_peers = bool(self._keys)

    def post(self, own: Sequence[float]) -> None:
        if self._keys:
            self._store.set(self._keys[own_rank()], json.dumps(own))

    def collect(self) -> Blame | None:
        """None until every rank has posted."""
        keys = list(self._keys.values())
        if not keys or not self._store.check(keys):
            return None
        waits = dict(zip(self._keys, map(json.loads, self._store.multi_get(keys)), strict=True))
        for key in keys:
            self._store.delete_key(key)
        return blame(waits)
