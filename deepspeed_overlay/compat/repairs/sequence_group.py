"""With a device mesh for Ulysses, ZeRO reduces over the data-parallel ranks alone. DeepSpeed 5248 and 6582."""

from typing import Any

from deepspeed import comm as dist
from deepspeed.utils import groups

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "sequence_group",
    "the ranks that share a sequence through a device mesh never add up their gradients",
    {"utils/groups.py": "_get_sequence_data_parallel_group _get_sequence_data_parallel_world_size"},
    last="0.19.9",
)


def _splits_sequences_by_mesh() -> bool:
    return groups.mesh_device is not None and groups.mpu is None and groups._get_sequence_parallel_world_size() > 1


@REPAIR.seams.around(groups, "_get_sequence_data_parallel_group")
def of_the_whole_mesh(stock: Stock) -> Any:
    if not _splits_sequences_by_mesh():
        return stock()
    REPAIR.log_effect()
    return groups._clone_world_group()


@REPAIR.seams.around(groups, "_get_sequence_data_parallel_world_size")
def size_of_the_whole_mesh(stock: Stock) -> Any:
    return dist.get_world_size() if _splits_sequences_by_mesh() else stock()
