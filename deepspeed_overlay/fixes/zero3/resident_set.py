# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Which ZeRO-3 weights the ranks have in memory as a phase opens. The phase's all-gathers leave those out."""

from typing import NamedTuple

from ..common import upstream_state
from ..common.rank_sync import RankSync
from .param import ParamStates
from .registry import ParamRegistry


class ResidentSet(NamedTuple):
    """The weights that a rank has in memory, by their ``ds_id``."""

    resident: frozenset[int] = frozenset()  # gathered, prefetched or cached
    pinned: frozenset[int] = frozenset()  # those of them that no module releases
    secondary: frozenset[int] = frozenset()  # the weights for which it has hpZ's secondary shard

    @classmethod
    def of_this_rank(cls, params: ParamRegistry, states: ParamStates) -> "ResidentSet":
        gathered = params.gathered_ids()
        return cls(
            gathered.union(states.private_ids()),
            frozenset([i for i in gathered if params[i].is_external_param or upstream_state.held_by_user(params[i])]),
            frozenset([ds_id for ds_id, param in params.items() if param.ds_secondary_tensor is not None]),
        )

    def shared_by_all(self, ranks: RankSync) -> "ResidentSet":
        return ResidentSet(*(frozenset(ranks.intersection(ids)) for ids in self))
