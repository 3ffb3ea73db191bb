"""Seams in DeepSpeed's ``partitioned_param_coordinator.py``."""

from typing import Any

import torch
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator

from ...fixes.repairs.shard_fence import wait_for_shard_writes
from ...fixes.zero3.walks import has_nothing_to_release
from ...seams import ANY, RELEASE, Stock

ANY.supply(Coordinator, "module_hooks", None)
ANY.supply(Coordinator, "fences_shard_writes", None)


@RELEASE.around(Coordinator, "reset_step")
@torch._disable_dynamo
def reset_step(stock: Stock, self: Any) -> None:
    if self.module_hooks is None:
        wait_for_shard_writes(self)
        stock(self)
    else:
        self.module_hooks.begin_pass()


@RELEASE.around(Coordinator, "release_backward_leftovers")
def release_backward_leftovers(stock: Stock, self: Any) -> None:
    if self.module_hooks is not None:
        self.module_hooks.end_backward()
    stock(self)


@RELEASE.around(Coordinator, "release_and_reset_all")
def release_and_reset_all(stock: Stock, self: Any, module: Any) -> None:
    if self.module_hooks is not None:
        self.module_hooks.release_all()
        if has_nothing_to_release(module):
            return
    stock(self, module)
