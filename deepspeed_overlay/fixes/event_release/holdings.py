# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Which ZeRO-3 weights the ranks have as a leg opens. Each rank's part in a gather follows from this alone."""

from typing import Any, NamedTuple

from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from ..common import upstream_state
from ..common.consensus import Consensus
from .weight_states import WeightStates

_NOT_AVAILABLE = ZeroParamStatus.NOT_AVAILABLE


class Weights(dict[int, Any]):
    """By ds_id. A rank may be asked for one that the script added to the model late, and that it hasn't run."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._look()

    def __missing__(self, ds_id: int) -> Any:
        self._look()
        if ds_id not in self:
            raise RuntimeError(f"another rank runs a ZeRO-3 weight that this rank's model lacks, with ds_id {ds_id}")
        return self[ds_id]

    def gathered(self) -> frozenset[int]:
        return frozenset([ds_id for ds_id, param in self.items() if param.ds_status is not _NOT_AVAILABLE])

    def _look(self) -> None:
        for module in self._model.modules():
            params = (*module.parameters(recurse=False), *getattr(module, "_external_params", {}).values())
            self.update((param.ds_id, param) for param in params if hasattr(param, "ds_id"))


class Holdings(NamedTuple):
    """The sets of weights that a rank has in memory, by their ``ds_id``."""

    present: frozenset[int] = frozenset()  # gathered, prefetched or parked
    pinned: frozenset[int] = frozenset()  # those of them that no module releases
    cut: frozenset[int] = frozenset()  # those that have hpZ's secondary shard

    @classmethod
    def of(cls, params: Weights, states: WeightStates) -> "Holdings":
        gathered = params.gathered()
        return cls(
            gathered.union(param.ds_id for param in states.private()),
            frozenset([i for i in gathered if params[i].is_external_param or upstream_state.held_by_user(params[i])]),
            frozenset([ds_id for ds_id, param in params.items() if param.ds_secondary_tensor is not None]),
        )

    def of_all_ranks(self, consensus: Consensus) -> "Holdings":
        return Holdings(*(frozenset(consensus.intersection(ids)) for ids in self))
