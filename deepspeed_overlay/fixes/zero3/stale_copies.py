# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Releases the gathered ZeRO-3 weights whose shards the script has written to.

Note [No stale copy]
    A weight that stays gathered between passes has its shard watched. Each pass begins by releasing, on all ranks, the
    weights whose shard any rank has written to. A pass that would make no collective does that only if the other ranks
    can join an all-reduce. If one has gone on to a collective of the script's, the pass uses the old copy, as stock
    does.
"""

from collections.abc import Iterable
from math import inf
from typing import Any

from ..common import upstream_state
from ..common.rank_sync import RankSync
from ..common.sharded_params import is_gathered
from ..common.torch_private import version_of
from ..common.upstream_types import Zero3Param
from ..guards.shard_writes import Checksums, ShardWatch, differ_from_their_shards
from .param import ParamStates, State
from .release_policy import ReleasePolicy


class StaleCopies:
    """This rank's record of the shards that have been written to since their weights were gathered."""

    def __init__(self, model: Any, states: ParamStates, policy: ReleasePolicy, compared_bytes: int) -> None:
        """Shards of up to ``compared_bytes`` are compared at once."""
        self.unreported: set[int] = set()  # the written shards that the other ranks haven't heard of
        self.persistent: list[Zero3Param] = [param for param in model.parameters() if param.ds_persist]
        self._model = model
        self._states = states
        self._policy = policy
        self._compared_bytes = compared_bytes
        self._snapshots, self._checksums = ShardWatch(), Checksums(model.parameters())
        self._versions: dict[int, int] = {}  # of the shards of the weights that the last forward has kept

    def watch(self) -> None:
        """The weights that will outlast this pass are as new as their shards, unless they are watched already."""
        kept = self._states.having(State.KEPT)
        self._versions = {param.ds_id: version_of(param.ds_tensor) for param in kept}
        lasting = self.persistent + (kept if self._policy.is_evaluating else [])
        self._snapshots.watch(p for p in lasting if is_gathered(p) and not upstream_state.held_by_user(p))

    def watches_part_of(self, module: Any) -> bool:
        return bool(self._checksums) or self._snapshots.watches_any(module.parameters())

    def look_before_pass(self) -> bool:
        """Returns whether this rank has written to a shard since it last looked."""
        # A backward usually releases what a training forward has kept, so those weights get no snapshot. Their
        # gathered copies stand in for one, unless the script has edited them.
        kept = (param for param in self._states.having(State.KEPT) if not self._snapshots.watches_any([param]))
        kept = (p for p in kept if p.ds_id not in self._policy.edits.edited and not upstream_state.held_by_user(p))
        copies = [(param, param.data) for param in kept]
        written = differ_from_their_shards(copies, self._compared_bytes)
        # A write may spare this rank's numbers and change another's, and all ranks should notice it.
        written += [p for p, _ in copies if version_of(p.ds_tensor) > self._versions.get(p.ds_id, inf)]
        return self.look_before_call(self._model, also_written=written)

    def look_before_call(self, module: Any, also_written: Iterable[Zero3Param] = ()) -> bool:
        """As ``look_before_pass``, for a call of a part of the model."""
        under_hpz = (p for p in self._checksums.changed(module.parameters()) if p.ds_secondary_tensor is not None)
        written = [*also_written, *self._snapshots.changed(), *under_hpz]
        self.unreported.update(param.ds_id for param in written)
        return bool(written)

    def release(self, ranks: RankSync) -> None:
        """Every rank calls this if any has a write to report."""
        written, self.unreported = ranks.union(self.unreported), set()
        for param in self._model.parameters():
            if param.ds_id in written and not param.ds_active_sub_modules and self._states.release(param, True):
                param.ds_secondary_tensor = None  # hpZ's shard is as old as the copy

    def clear(self) -> None:
        self._snapshots.clear()
        self.unreported.clear()
