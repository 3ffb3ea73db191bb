"""ZeRO-3's ``offload_states`` lays the shards out in the model's order, and their buffer is in the optimizer's.

With frozen weights that raises (DeepSpeed 7251). With several parameter groups the shards point at each other's
numbers while they are offloaded, and on the oldest releases ``reload_states`` leaves them so.
"""

import types
from typing import Any

from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "offload_states",
    "ZeRO-3's offload_states() mixes up the shards of a model with frozen weights or several parameter groups",
    {"runtime/zero/stage3.py": "offload_states reload_states"},
)


@REPAIR.seams.around(Stage3, "offload_states")
@REPAIR.seams.around(Stage3, "reload_states")
def in_the_buffers_order(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    """Both methods use ``self.module`` only to list the shards."""
    model, trained = self.module, [param for group in self.fp16_groups for param in group]
    if list(map(id, trained)) != list(map(id, model.parameters())):
        REPAIR.log_effect()
    self.module = types.SimpleNamespace(parameters=trained.__iter__)
    try:
        stock(self, *args, **kwargs)
    finally:
        self.module = model
