"""hpZ goes on gathering from secondary shards after the weights have been loaded or edited. DeepSpeed 7606."""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.partition_parameters import GatheredParameters, Init

from ...fixes.repairs.secondary_shards import drop_secondary_shards, lacking_secondary_shards
from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "secondary_shards",
    "hpZ computes with stale weights after a checkpoint is loaded or a weight is written",
    {
        "runtime/zero/partition_parameters.py": "_partition _partition_param_sec GatheredParameters.__exit__",
        "runtime/engine.py": "_load_checkpoint()",
    },
)


@REPAIR.seams.around(DeepSpeedEngine, "_load_checkpoint")
def _load_checkpoint(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    loaded = stock(self, *args, **kwargs)
    if drop_secondary_shards(self.module.parameters()):
        REPAIR.log_effect()
    return loaded


@REPAIR.seams.around(GatheredParameters, "__exit__")
def discarding_edits(stock: Stock, self: Any, *error: Any) -> Any:
    """With no ``modifier_rank``, edits don't reach the primary shards."""
    lacking = lacking_secondary_shards(self.params) if self.enabled and self.src_rank is None else []
    try:
        return stock(self, *error)
    finally:
        drop_secondary_shards(lacking)


@REPAIR.seams.up_to("0.18.2").around(Init, "_partition")
def renewing_written_shards(stock: Stock, self: Any, param_list: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("has_been_updated") and drop_secondary_shards(param_list):
        REPAIR.log_effect()
    stock(self, param_list, *args, **kwargs)
