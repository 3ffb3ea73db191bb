"""Seams in DeepSpeed's ``stage_1_and_2.py``."""

import contextlib
from typing import Any

import torch
from deepspeed.runtime.zero import stage_1_and_2
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Optimizer
from deepspeed.utils import mixed_precision_linkage

from ...fixes.guards.backward_hooks import run_last
from ...fixes.offload.gradients import note_overflow, on_16_bit_gradients
from ...fixes.offload.update import with_offloaded_update
from ...fixes.zero12.reducer import before_gradient_request
from ...fixes.zero12.update import flat_master_gradient, norms_in_place_of, overflowed
from ...seams import ANY, OFFLOAD, RING, Stock, underneath

ANY.supply(Optimizer, "reducer", None)
ANY.supply(Optimizer, "weight_gather", None)
ANY.supply(Optimizer, "offloaded_update", None)

_stepping: list[Any] = []  # the optimizer with the fix whose step is running


@RING.around(stage_1_and_2, "all_gather_dp_groups")
def all_gather_dp_groups(stock: Stock, groups_flat: list[torch.Tensor], **others: Any) -> None:
    if not _stepping or _stepping[-1].bit16_groups_flat is not groups_flat:
        stock(groups_flat, **others)
    else:
        _stepping[-1].weight_gather.gather()


@RING.around(Optimizer, "enter_backward")
def enter_backward(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    if self.reducer is not None:
        run_last(self._grad_acc_hooks)
    stock(self, *args, **kwargs)


@RING.around(Optimizer, "setup_buckets")
def setup_buckets(stock: Stock, self: Any) -> None:
    if self.reducer is None:
        stock(self)
    elif not self.ready_for_gradients:
        self.micro_step_id, self.ready_for_gradients = self.micro_step_id + 1, True


@RING.around(Optimizer, "process_gradients")
def process_gradients(stock: Stock, self: Any, param: Any, i: int) -> None:
    stock(self, param, i)
    if self.reducer is not None:
        self.reducer.note_gradient(param)


@RING.around(Optimizer, "reduce_independent_p_g_buckets_and_remove_grads")
def add_to_bucket(stock: Stock, self: Any, param: Any, i: int) -> None:
    if self.reducer is None:
        stock(self, param, i)
    else:
        self.reducer.add(param)


@RING.around(Optimizer, "reduce_gradients")
def reduce_gradients(stock: Stock, self: Any, pipeline_parallel: bool = False) -> None:
    if self.reducer is not None:
        self.reducer.begin_epilogue()
    stock(self, pipeline_parallel and self.reducer is None)  # all that it does for a pipeline is allocate


@RING.around(Optimizer, "reduce_ipg_grads")
def reduce_ipg_grads(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    if self.reducer is None:
        stock(self, *args, **kwargs)


def _without_barriers(stock: Stock, self: Any) -> None:
    """Upstream's device-wide syncs and whole-stream waits are under ``if self.overlap_comm``."""
    before, self.overlap_comm = self.overlap_comm, False
    try:
        stock(self)
    finally:
        self.overlap_comm = before


@RING.around(Optimizer, "independent_gradient_partition_epilogue")
def independent_gradient_partition_epilogue(stock: Stock, self: Any) -> None:
    if self.reducer is None:
        stock(self)
    else:
        self.reducer.end_backward(lambda: _without_barriers(stock, self))


@RING.around(Optimizer, "finalize_gradient_accumulation_boundary")
def finalize_gradient_accumulation_boundary(stock: Stock, self: Any) -> None:
    if self.reducer is None:
        stock(self)
    else:
        epilogue = underneath(independent_gradient_partition_epilogue)
        self.reducer.end_accumulation(lambda: _without_barriers(epilogue, self))
        _without_barriers(stock, self)


@RING.around(mixed_precision_linkage, "get_full_hp_grad")
@RING.around(mixed_precision_linkage, "set_full_hp_grad")
def checking_the_request(stock: Stock, param: Any, *args: Any, **kwargs: Any) -> Any:
    """The optimizer has that module bind these two functions to each of its weights."""
    before_gradient_request(param)
    return stock(param, *args, **kwargs)


@RING.around(Optimizer, "has_overflow_partitioned_grads_serial")
def has_overflow(stock: Stock, self: Any) -> Any:
    return stock(self) if self.reducer is None else overflowed(self)


@RING.around(Optimizer, "get_grad_norm_direct")
def get_grad_norm_direct(
    stock: Stock, self: Any, gradients: Any, params: Any, norm_type: float = 2, *args: Any, **kwargs: Any
) -> Any:
    if self.reducer is not None and norm_type == 2:
        gradients = norms_in_place_of(gradients)
    return stock(self, gradients, params, norm_type, *args, **kwargs)


@RING.around(Optimizer, "_get_preflattened_grad_partition")
def _get_preflattened_grad_partition(stock: Stock, self: Any, group_idx: int) -> Any:
    flat = stock(self, group_idx)
    return flat_master_gradient(self, group_idx) if flat is None and self.reducer is not None else flat


@RING.around(Optimizer, "step")
def step(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.reducer is None:
        return stock(self, *args, **kwargs)
    _stepping.append(self)
    try:
        return stock(self, *args, **kwargs)
    finally:
        _stepping.pop()


@OFFLOAD.around(Optimizer, "step")
def restoring_the_partitions(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as self._hidden_partitions:
        return stock(self, *args, **kwargs)


OFFLOAD.derive(Optimizer, "step", with_offloaded_update)


@OFFLOAD.around(Optimizer, "unscale_and_clip_grads")
def unscale_and_clip_grads(stock: Stock, self: Any, gradients: list[torch.Tensor], total_norm: Any) -> None:
    if self.offloaded_update is None or not self.offloaded_update.is_stepping:
        stock(self, gradients, total_norm)
    else:
        self.offloaded_update.gradients.scale(gradients[0], lambda: stock(self, gradients, total_norm))


@OFFLOAD.around(Optimizer, "_optimizer_step")
def _optimizer_step(stock: Stock, self: Any, group: int) -> None:
    """The copy to the weights comes next, in the middle of ``step``. It is given empty tensors to copy."""
    if self.offloaded_update is None or not self.offloaded_update.is_stepping:
        stock(self, group)
        return
    self.offloaded_update.step_zero12(self, group, lambda: stock(self, group))
    nothing, masters, weights = (
        torch.empty(0),
        self.single_partition_of_fp32_groups,
        self.parallel_partitioned_bit16_groups,
    )
    self._hidden_partitions.callback(masters.__setitem__, group, masters[group])
    self._hidden_partitions.callback(weights.__setitem__, group, weights[group])
    masters[group], weights[group] = nothing, [nothing] * len(weights[group])
    self.param_buffer_of_bit16_for_cpu_offload_groups = [nothing] * len(masters)


@RING.around(Optimizer, "_optimizer_step")
def keeping_the_old_weights(stock: Stock, self: Any, group: int) -> None:
    """The offloaded update writes the weights inside the seam above. DeepSpeed writes them after this call."""
    if self.weight_gather is not None and self.cpu_offload:
        self.weight_gather.keep_old_weights(group)
    stock(self, group)
    if self.weight_gather is not None and not self.cpu_offload:
        self.weight_gather.keep_old_weights(group)


@OFFLOAD.around(Optimizer, "reset_cpu_buffers")
def without_zeroing(stock: Stock, self: Any) -> None:
    """Where the zeroing can wait, it is shown no partitions."""
    if self.offloaded_update is not None and self.offloaded_update.is_stepping:
        self._hidden_partitions.close()
    masters = self.single_partition_of_fp32_groups
    if self.offloaded_update is not None and self.offloaded_update.gradients.put_off_zeroing():
        self.single_partition_of_fp32_groups = []
    try:
        stock(self)
    finally:
        self.single_partition_of_fp32_groups = masters


@OFFLOAD.around(Optimizer, "async_inplace_copy_grad_to_fp32_buffer_from_gpu")
def without_a_second_copy(stock: Stock, self: Any, param: Any) -> None:
    if self.offloaded_update is not None and self.offloaded_update.gradients.has_zero12_sum(param):
        self.clear_grad_attribute(param)
    else:
        stock(self, param)


@OFFLOAD.around(Optimizer, "update_offload_overflow_tracker_for_param_grad")
def leaving_it_to_the_norms(stock: Stock, self: Any, param: Any) -> None:
    if self.offloaded_update is None:
        stock(self, param)


@OFFLOAD.around(Optimizer, "has_overflow")
def going_by_the_norms(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.offloaded_update is not None:
        note_overflow(self)
    return stock(self, *args, **kwargs)


@OFFLOAD.around(Optimizer, "offload_states")
def handing_memory_back(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    if self.offloaded_update is not None:
        self.offloaded_update.device_state.release()
    stock(self, *args, **kwargs)


OFFLOAD.derive(Optimizer, "async_inplace_copy_grad_to_fp32_buffer_from_gpu", on_16_bit_gradients)
OFFLOAD.derive(Optimizer, "_get_offload_gradient_dict", on_16_bit_gradients)


@OFFLOAD.around(Optimizer, "_get_offload_gradient_dict")
def _get_offload_gradient_dict(stock: Stock, self: Any) -> None:
    stock(self)
    if self.offloaded_update is not None:
        self.offloaded_update.wrap_gradient_views(self)
