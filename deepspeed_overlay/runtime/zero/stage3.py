"""Seams in DeepSpeed's ``stage3.py``. The logic is in ``gradient_release``."""

from typing import Any

import torch
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

from ...seams import Stock, around, unset_by_default

unset_by_default(Stage3, "gradient_release")


@around(Stage3, "_ipg_bucket_capacity")
def _ipg_bucket_capacity(stock: Stock, self: Any, bucket: Any) -> Any:
    return stock(self, bucket) if self.gradient_release is None else self.gradient_release.batch_numel


@around(Stage3, "reduce_independent_p_g_buckets_and_remove_grads")
def add_to_bucket(stock: Stock, self: Any, param: Any) -> None:
    stock(self, param)
    if self.gradient_release is not None and (full := self.gradient_release.added(self, param)):
        self._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads(full)


@around(Stage3, "__avg_scatter_grads")
def _avg_scatter_grads(stock: Stock, self: Any, params: list[Any], comm_dtype: torch.dtype) -> Any:
    if self.gradient_release is None:
        return stock(self, params, comm_dtype)
    self.gradient_release.start_reduce(self, params, comm_dtype)
    partitions = stock(self, params, comm_dtype)
    self.gradient_release.finish_reduce(params)
    return partitions


@around(Stage3, "__reduce_and_partition_ipg_grads")
def _flush_bucket(stock: Stock, self: Any, comm_dtype: torch.dtype) -> None:
    stock(self, comm_dtype)
    if self.gradient_release is not None:
        self.gradient_release.flushed(self, comm_dtype)


@around(Stage3, "independent_gradient_partition_epilogue")
def independent_gradient_partition_epilogue(stock: Stock, self: Any) -> None:
    stock(self)
    if self.gradient_release is not None:
        self.gradient_release.queue.drain()
