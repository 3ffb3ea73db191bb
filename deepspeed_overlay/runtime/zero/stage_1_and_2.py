"""Seams in DeepSpeed's ``stage_1_and_2.py``. The logic is in ``ring_reduction``."""

from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ...seams import Stock, around, unset_by_default

unset_by_default(DeepSpeedZeroOptimizer, "ring_reduction")


@around(DeepSpeedZeroOptimizer, "setup_buckets")
def setup_buckets(stock: Stock, self: Any) -> None:
    if self.ring_reduction is None:
        stock(self)
    elif not self.ready_for_gradients:  # the ring allocates on demand
        self.micro_step_id, self.ready_for_gradients = self.micro_step_id + 1, True


@around(DeepSpeedZeroOptimizer, "reduce_independent_p_g_buckets_and_remove_grads")
def add_to_bucket(stock: Stock, self: Any, param: Any, i: int) -> None:
    if self.ring_reduction is not None:
        self.ring_reduction.make_room(self, param)
    stock(self, param, i)


@around(DeepSpeedZeroOptimizer, "reduce_ipg_grads")
def reduce_ipg_grads(stock: Stock, self: Any, comm_dtype: torch.dtype | None = None) -> None:
    if self.ring_reduction is None:
        stock(self, comm_dtype)
    else:
        flushes = self.ring_reduction.start_flush(self, comm_dtype)
        stock(self, comm_dtype)
        self.ring_reduction.finish_flush(self, flushes)


@around(DeepSpeedZeroOptimizer, "average_tensor")
def average_tensor(stock: Stock, self: Any, tensor: torch.Tensor, communication_data_type: torch.dtype) -> None:
    if self.ring_reduction is None:
        stock(self, tensor, communication_data_type)
    else:
        # Upstream makes the current stream wait on the reduction stream. From that stream, the wait is void.
        with get_accelerator().stream(self.reduction_stream):
            stock(self, tensor, communication_data_type)


@around(DeepSpeedZeroOptimizer, "_release_ipg_buffers")
def _release_ipg_buffers(stock: Stock, self: Any) -> None:
    stock(self)
    if self.ring_reduction is not None:
        self.ring_reduction.release()
