# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds the weights of a ZeRO-3 model by the ids that the ranks and the plans use for them."""

from typing import Any

from ..common.sharded_params import NOT_AVAILABLE, gathered_bytes
from ..common.upstream_types import Zero3Param
from .plan.prefetch import Weight


class ParamRegistry(dict[int, Zero3Param]):
    """A model's weights by ``ds_id``. Another rank may name one that was added late, and that this rank hasn't run."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._add_the_models_params()

    def __missing__(self, ds_id: int) -> Zero3Param:
        self._add_the_models_params()
        if ds_id not in self:
            raise RuntimeError(f"another rank runs a ZeRO-3 weight that this rank's model lacks, with ds_id {ds_id}")
        return self[ds_id]

    def gathered_ids(self) -> frozenset[int]:
        return frozenset([ds_id for ds_id, param in self.items() if param.ds_status is not NOT_AVAILABLE])

    def weight_of(self, ds_id: int) -> Weight:
        param = self[ds_id]
        return Weight(ds_id, param.ds_numel, gathered_bytes(param), param.ds_persist)

    def _add_the_models_params(self) -> None:
        for module in self._model.modules():
            params = (*module.parameters(recurse=False), *getattr(module, "_external_params", {}).values())
            self.update((param.ds_id, param) for param in params if hasattr(param, "ds_id"))
