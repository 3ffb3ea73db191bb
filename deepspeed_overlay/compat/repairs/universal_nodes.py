"""From a universal checkpoint, ZeRO-3 takes the shard that has the number of its local rank. DeepSpeed 7601."""

from typing import Any

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "universal_nodes",
    "ZeRO-3 loads the wrong shards of a universal checkpoint on every node but the first",
    {"runtime/zero/stage3.py": "load_hp_checkpoint_state"},
    last="0.17.6",
)


@REPAIR.seams.around(Stage3, "load_hp_checkpoint_state")
def by_data_parallel_rank(stock: Stock, self: Any, *args: Any) -> Any:
    local_rank, group = dist.get_local_rank, self.dp_process_group
    if dist.get_world_size(group) > get_accelerator().device_count():
        REPAIR.log_effect()
    dist.get_local_rank = lambda: dist.get_rank(group)
    try:
        return stock(self, *args)
    finally:
        dist.get_local_rank = local_rank
