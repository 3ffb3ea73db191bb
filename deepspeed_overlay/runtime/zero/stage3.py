"""Seams in DeepSpeed's ``stage3.py``. The logic is in ``gradient_release`` and ``shard_fence``."""

from typing import Any

import torch
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

from ...seams import Stock, around, unset_by_default
from .shard_fence import wait_for_shard_writes

unset_by_default(Stage3, "gradient_release")


@around(Stage3, "reduce_independent_p_g_buckets_and_remove_grads")
def add_to_bucket(stock: Stock, self: Any, param: Any) -> None:
    if self.gradient_release is None:
        stock(self, param)
    else:
        self.gradient_release.add(param)


@around(Stage3, "__reduce_and_partition_ipg_grads")
def _flush_bucket(stock: Stock, self: Any, comm_dtype: torch.dtype) -> None:
    if self.gradient_release is None:
        stock(self, comm_dtype)
    else:
        self.gradient_release.send_the_rest(self, comm_dtype)


@around(Stage3, "independent_gradient_partition_epilogue")
def independent_gradient_partition_epilogue(stock: Stock, self: Any) -> None:
    stock(self)
    if self.gradient_release is not None:
        self.gradient_release.finish(self)


@around(Stage3, "_post_step")
def _post_step(stock: Stock, self: Any, timer_names: Any) -> None:
    wait_for_shard_writes(self._get_param_coordinator())
    stock(self, timer_names)
