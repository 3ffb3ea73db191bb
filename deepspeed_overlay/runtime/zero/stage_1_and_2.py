"""Seams in DeepSpeed's ``stage_1_and_2.py``."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.runtime.zero import stage_1_and_2
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Optimizer

from ...fixes.common.hook_watch import run_last
from ...fixes.reduce_ring.owners import reduce_to_owners
from ...fixes.reduce_ring.reduction import join_adjacent
from ...seams import Stock, around, replace_global, unset_by_default

unset_by_default(Optimizer, "reduces_to_owners")
unset_by_default(Optimizer, "ring_reduction")
unset_by_default(Optimizer, "weight_stream")

_stepping: list[Any] = []  # the optimizer with a weight stream whose step is running


def _all_gather_dp_groups(stock: Stock, groups_flat: list[torch.Tensor], **others: Any) -> None:
    if _stepping and _stepping[-1].bit16_groups_flat is groups_flat:
        _stepping[-1].weight_stream.send()
    else:
        stock(groups_flat, **others)


replace_global(
    stage_1_and_2, "all_gather_dp_groups", functools.partial(_all_gather_dp_groups, stage_1_and_2.all_gather_dp_groups)
)


@contextlib.contextmanager
def _without_barriers(self: Any) -> Iterator[None]:
    """Upstream's reverse waits and device-wide syncs are all under ``if self.overlap_comm``."""
    before, self.overlap_comm = self.overlap_comm, False
    try:
        yield
    finally:
        self.overlap_comm = before


@around(Optimizer, "_gradient_stream_safety_enabled")
def _gradient_stream_safety_enabled(stock: Stock, self: Any) -> bool:
    return self.ring_reduction is not None or stock(self)


@around(Optimizer, "enter_backward")
def enter_backward(stock: Stock, self: Any) -> None:
    if self.ring_reduction is not None:
        run_last(self._grad_acc_hooks)
    stock(self)


@around(Optimizer, "setup_buckets")
def setup_buckets(stock: Stock, self: Any) -> None:
    if self.ring_reduction is None:
        stock(self)
    elif not self.ready_for_gradients:  # the ring allocates on demand
        self.micro_step_id, self.ready_for_gradients = self.micro_step_id + 1, True


@around(Optimizer, "reduce_independent_p_g_buckets_and_remove_grads")
def add_to_bucket(stock: Stock, self: Any, param: Any, i: int) -> None:
    if self.ring_reduction is None:
        stock(self, param, i)
    else:
        self.ring_reduction.make_room(self, param)
        stock(self, param, i)
        self.ring_reduction.flush_if_full(self, param)


@around(Optimizer, "reduce_ipg_grads")
def reduce_ipg_grads(stock: Stock, self: Any, comm_dtype: torch.dtype | None = None) -> None:
    if self.ring_reduction is None:
        stock(self, comm_dtype)
    else:
        with self.ring_reduction.flushing(self, comm_dtype), _without_barriers(self):
            stock(self, comm_dtype)


@around(Optimizer, "allreduce_and_scatter")
def allreduce_and_scatter(stock: Stock, self: Any, bucket: list[Any], dtype: torch.dtype, **options: Any) -> None:
    stock(
        self, reduce_to_owners(self, bucket, dtype, **options) if self.reduces_to_owners else bucket, dtype, **options
    )


@around(Optimizer, "step")
def step(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.weight_stream is None:
        return stock(self, *args, **kwargs)
    self.weight_stream.finish()
    _stepping.append(self)
    try:
        return stock(self, *args, **kwargs)
    finally:
        _stepping.pop().weight_stream.guard()


def _with_the_new_weights(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.weight_stream is not None:
        self.weight_stream.finish()
    return stock(self, *args, **kwargs)


for _name in ("enter_backward", "update_lp_params", "offload_states", "destroy"):
    around(Optimizer, _name)(_with_the_new_weights)


@around(Optimizer, "allreduce_bucket")
def allreduce_bucket(stock: Stock, self: Any, bucket: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    return stock(self, join_adjacent(bucket) if self.reduces_to_owners else bucket, *args, **kwargs)


@around(Optimizer, "copy_grads_in_partition")
def copy_grads_in_partition(stock: Stock, self: Any, param: Any, group_idx: int | None = None) -> None:
    if self.ring_reduction is not None:
        self.ring_reduction.make_room_in_partition(self, param, group_idx)
    stock(self, param, group_idx)


@around(Optimizer, "independent_gradient_partition_epilogue")
def independent_gradient_partition_epilogue(stock: Stock, self: Any) -> None:
    if self.ring_reduction is None:
        stock(self)
    else:
        with self.ring_reduction.ending_backward(self), _without_barriers(self):
            stock(self)


@around(Optimizer, "finalize_gradient_accumulation_boundary")
def finalize_gradient_accumulation_boundary(stock: Stock, self: Any) -> None:
    if self.ring_reduction is None:
        stock(self)
    else:
        self.ring_reduction.wait_for_reductions(self)
        with _without_barriers(self):
            stock(self)


@around(Optimizer, "update_offload_overflow_tracker")
def update_offload_overflow_tracker(stock: Stock, self: Any, grad: torch.Tensor | None) -> None:
    if self.ring_reduction is None or not self.ring_reduction.defers_overflow_check(self, grad):
        stock(self, grad)


@around(Optimizer, "_wait_for_offload_copies")
def _wait_for_offload_copies(stock: Stock, self: Any) -> None:
    if self.ring_reduction is None or not self.ring_reduction.orders_offload_copies(self):
        stock(self)
