"""ZeRO-3 divides gradients by too much in two settings.

Its reduce-scatter averages over the ranks that share a sequence, whose gradients ZeRO-1/2 adds up (DeepSpeed 5248).
And it doesn't multiply by ``gradient_predivide_factor`` again if that equals the number of ranks.
"""

from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "zero3_average",
    "ZeRO-3's gradients are too small with Ulysses, or with a gradient_predivide_factor equal to the number of ranks",
    {"runtime/zero/stage3.py": "__avg_scatter_grads __avg_scatter_contiguous_grads"},
    last="0.19.9",
)


def _missing_predivide_factor(optimizer: Any) -> float:
    factor: float = optimizer.gradient_predivide_factor
    is_skipped = optimizer.postscale_gradients and factor == dist.get_world_size(optimizer.dp_process_group)
    return factor if is_skipped else 1


def _scaled(partitions: list[torch.Tensor], factor: float) -> list[torch.Tensor]:
    return partitions if factor == 1 else [partition * factor for partition in partitions]


@REPAIR.seams.around(Stage3, "__avg_scatter_grads")
def after_a_reduce_scatter(stock: Stock, self: Any, *args: Any) -> list[torch.Tensor]:
    return _scaled(stock(self, *args), self.sequence_parallel_size * _missing_predivide_factor(self))


@REPAIR.seams.around(Stage3, "__avg_scatter_contiguous_grads")
def after_an_all_reduce(stock: Stock, self: Any, *args: Any) -> list[torch.Tensor]:
    return _scaled(stock(self, *args), _missing_predivide_factor(self))


@REPAIR.seams.around(Stage3, "_pre_step")
def logging_the_effect(stock: Stock, self: Any) -> None:
    """The ZeRO-3 fix has reductions of its own, which are right."""
    if _missing_predivide_factor(self) != 1 or (self.sequence_parallel_size > 1 and self.reduce_scatter):
        REPAIR.log_effect()
    stock(self)
