"""ZeRO-3 loads the wrong weights, or none, from a checkpoint whose optimizer state it is told to leave.

With ``load_optimizer_states=False`` it merges the shards of the latest checkpoint, whatever the tag. With
``load_module_only=True`` alone it doesn't merge any, and so loads no trainable weight.
"""

import functools
from typing import Any

from deepspeed.runtime import engine

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "zero3_weights_only",
    "ZeRO-3 ignores the tag with load_optimizer_states=False, and loads no weights with load_module_only=True",
    {"runtime/engine.py": "_load_checkpoint load_checkpoint"},
    last="0.19.8",
)


@REPAIR.seams.around(engine.DeepSpeedEngine, "_load_checkpoint")
def merging_the_named_checkpoint(stock: Stock, self: Any, load_dir: Any, tag: Any, **options: Any) -> Any:
    leaves_optimizer = options.get("load_module_only") or not options.get("load_optimizer_states", True)
    if not (self.zero_optimization_partition_weights() and leaves_optimizer) or self.load_universal_checkpoint():
        return stock(self, load_dir, tag, **options)
    REPAIR.log_effect()
    merge = engine.get_fp32_state_dict_from_zero_checkpoint
    engine.get_fp32_state_dict_from_zero_checkpoint = functools.partial(merge, tag=str(tag))
    try:
        return stock(self, load_dir, tag, **{**options, "load_optimizer_states": False})
    finally:
        engine.get_fp32_state_dict_from_zero_checkpoint = merge
