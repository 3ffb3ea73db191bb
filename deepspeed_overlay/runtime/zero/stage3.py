"""Seams in DeepSpeed's ``stage3.py``."""

from types import SimpleNamespace
from typing import Any

import torch
from deepspeed.checkpoint.constants import FP32_FLAT_GROUPS
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

from ...fixes.common import upstream_state
from ...fixes.offload.gradients import on_16_bit_gradients, without_gradient
from ...fixes.offload.update import with_offloaded_update
from ...fixes.repairs import leaf_gradients
from ...fixes.repairs.full_values import own_part, padded
from ...fixes.repairs.shard_fence import wait_for_shard_writes
from ...fixes.zero3.param import note_shard_write
from ...fixes.zero3.update import flattener_for, with_the_same_norm
from ...seams import ANY, OFFLOAD, RELEASE, Stock

ANY.supply(Stage3, "reducer", None)
ANY.supply(Stage3, "offloaded_update", None)


@RELEASE.around(Stage3, "reduce_independent_p_g_buckets_and_remove_grads")
def add_to_bucket(stock: Stock, self: Any, param: Any) -> None:
    if self.reducer is None:
        stock(self, param)
    else:
        self.reducer.add(param)


@RELEASE.around(Stage3, "should_refresh_expected_hook_count")
def should_count_hooks(stock: Stock, self: Any) -> bool:
    return stock(self) and (self.reducer is None or self.reducer.needs_hook_count())


@RELEASE.around(Stage3, "__reduce_and_partition_ipg_grads")
def _flush_bucket(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    if self.reducer is None:
        stock(self, *args, **kwargs)
    else:
        self.reducer.reduce_the_rest()


@RELEASE.around(Stage3, "independent_gradient_partition_epilogue")
def independent_gradient_partition_epilogue(stock: Stock, self: Any) -> None:
    leaf_gradients.reduce_early_leaves(self)
    stock(self)
    if self.reducer is not None:
        self.reducer.end_backward()


@RELEASE.around(Stage3, "_pre_step")
def _pre_step(stock: Stock, self: Any) -> None:
    if (hooks := self._get_param_coordinator().module_hooks) is not None:
        hooks.phases.begin_step(self)
    stock(self)


@RELEASE.around(Stage3, "get_grad_norm_direct")
def get_grad_norm_direct(stock: Stock, self: Any, gradients: Any, params: Any, norm_type: float = 2) -> Any:
    if self.reducer is not None and norm_type == 2:
        gradients = with_the_same_norm(self, gradients)
    return stock(self, gradients, params, norm_type)


@RELEASE.around(Stage3, "_prepare_fp32_grad_for_sub_group")
def _prepare_fp32_grad_for_sub_group(stock: Stock, self: Any, sub_group: int) -> None:
    flatten = self.flatten
    if self.reducer is not None:
        self.flatten = flattener_for(self, sub_group)
    try:
        stock(self, sub_group)
    finally:
        self.flatten = flatten


@RELEASE.around(Stage3, "offload_states")
def offload_states(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    if self.reducer is not None:
        self.reducer.partition.restore()
    stock(self, *args, **kwargs)


@RELEASE.around(Stage3, "_post_step")
def _post_step(stock: Stock, self: Any, timer_names: Any) -> None:
    wait_for_shard_writes(self._get_param_coordinator())
    if (hooks := self._get_param_coordinator().module_hooks) is not None:
        hooks.phases.end_update()
    stock(self, timer_names)
    if hooks is not None:
        hooks.phases.end_step()


@RELEASE.around(Stage3, "checkpoint_event_epilogue")
def checkpoint_event_epilogue(stock: Stock, self: Any) -> None:
    stock(self)
    if (hooks := self._get_param_coordinator().module_hooks) is not None:
        hooks.phases.end_checkpoint()


@RELEASE.around(Stage3, "create_reduce_and_remove_grad_hooks")
def create_reduce_and_remove_grad_hooks(stock: Stock, self: Any) -> None:
    stock(self)
    leaf_gradients.put_off_early_leaves(self)


@RELEASE.around(Stage3, "set_fp32_grad_for_param")
def set_fp32_grad_for_param(stock: Stock, self: Any, value: torch.Tensor, param: Any) -> None:
    stock(self, padded(value, param), param)


@RELEASE.around(Stage3, "update_fp32_grad_for_param_vectorized")
def update_gradients(stock: Stock, self: Any, update_func: Stock, param_list: list[Any]) -> None:
    stock(self, lambda gradient, param: padded(update_func(gradient, param), param), param_list)


@RELEASE.around(Stage3, "get_fp32_grad_for_param")
@RELEASE.around(Stage3, "set_fp32_grad_for_param")
@RELEASE.around(Stage3, "get_local_fp32_grad_for_param")
@RELEASE.around(Stage3, "set_local_grad_for_param")
@RELEASE.around(Stage3, "update_fp32_grad_for_param_vectorized")
def checking_the_request(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.reducer is not None:
        self.reducer.hooks.check_request()
    return stock(self, *args, **kwargs)


@RELEASE.around(Stage3, "set_full_hp_param")
def set_full_hp_param(stock: Stock, self: Any, value: torch.Tensor, param: Any, optim_state_key: Any = None) -> None:
    if value.numel() == param.ds_numel and param.padding_size():
        self.set_local_hp_param(own_part(value, param), param, optim_state_key)
    else:
        stock(self, value, param, optim_state_key)
    if optim_state_key is None:
        note_shard_write(param)


OFFLOAD.derive(Stage3, "step", with_offloaded_update)
OFFLOAD.derive(Stage3, "_offload_grad_partition_at_boundary", on_16_bit_gradients)


@OFFLOAD.around(Stage3, "unscale_and_clip_grads")
def unscale_and_clip_grads(stock: Stock, self: Any, sub_group: int, total_norm: Any) -> None:
    if self.offloaded_update is None:
        stock(self, sub_group, total_norm)
    else:
        gradient = self.fp32_partitioned_groups_flat[sub_group].grad
        self.offloaded_update.gradients.scale(gradient, lambda: stock(self, sub_group, total_norm))


@OFFLOAD.around(Stage3, "_can_copy_back_from_cpu_adam")
def _can_copy_back_from_cpu_adam(stock: Stock, self: Any, sub_group: int) -> bool:
    return self.offloaded_update is None and stock(self, sub_group)


@OFFLOAD.around(Stage3, "_optimizer_step")
def _optimizer_step(stock: Stock, self: Any, sub_group: int, **scale: float) -> None:
    if self.offloaded_update is None:
        stock(self, sub_group, **scale)
    else:
        self.offloaded_update.step_zero3(self, sub_group, lambda: stock(self, sub_group, **scale), **scale)


@OFFLOAD.around(Stage3, "_reassign_or_swap_out_partitioned_parameters")
def copy_to_the_weights(stock: Stock, self: Any, sub_group: int) -> None:
    if self.offloaded_update is None or not self.offloaded_update.is_stepping:
        stock(self, sub_group)
    else:
        self._unflatten_partitioned_parameters(sub_group)


@OFFLOAD.around(Stage3, "partition_grads")
def without_fetching_back(stock: Stock, self: Any, params: Any, parts: Any) -> Any:
    """It sends a step's first gradient to the host, and fetches it back. It is given the gradient as its buffer."""
    begun = upstream_state.ids_with_gradients(self)
    if self.offloaded_update is None or self.reducer is None or begun is None:
        return stock(self, params, parts)
    buffers = getattr(self, upstream_state.GRADIENT_PARTITIONS)
    new = ((param.ds_id, part) for param, part in zip(params, parts, strict=True) if param.ds_id not in begun)
    firsts = {ds_id: part.to(buffers[ds_id].dtype) for ds_id, part in new}
    on_host = {ds_id: buffers[ds_id] for ds_id in firsts}
    for ds_id, part in firsts.items():
        on_host[ds_id][: len(part)].copy_(part, non_blocking=True)
    buffers.update(firsts)
    try:
        return stock(self, params, parts)
    finally:
        buffers.update(on_host)


@OFFLOAD.around(Stage3, "partition_grads")
def without_a_second_copy(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    """It sends each sum to the accumulation buffer and then to the gradient. A copy to a meta tensor does nothing."""
    if (update := self.offloaded_update) is None:
        return stock(self, *args, **kwargs)
    masters = self.fp32_partitioned_groups_flat
    self.fp32_partitioned_groups_flat = [
        SimpleNamespace(grad=master.grad.new_empty(len(master.grad), device="meta"))
        if update.gradients.is_zero3_buffer(index)
        else master
        for index, master in enumerate(masters)
    ]
    try:
        return stock(self, *args, **kwargs)
    finally:
        self.fp32_partitioned_groups_flat = masters


@OFFLOAD.around(Stage3, "offload_states")
def handing_memory_back(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    if self.offloaded_update is not None:
        self.offloaded_update.device_state.release()
    stock(self, *args, **kwargs)


@OFFLOAD.around(Stage3, "_rigid_state_dict")
def _rigid_state_dict(stock: Stock, self: Any) -> Any:
    state = stock(self)
    if self.offloaded_update is not None:
        state[FP32_FLAT_GROUPS] = list(map(without_gradient, state[FP32_FLAT_GROUPS]))
    return state


@OFFLOAD.around(Stage3, "get_fp32_grad_partitions")
@OFFLOAD.around(Stage3, "get_fp32_grad_for_param")
@OFFLOAD.around(Stage3, "set_fp32_grad_for_param")
@OFFLOAD.around(Stage3, "get_local_fp32_grad_for_param")
@OFFLOAD.around(Stage3, "set_local_grad_for_param")
@OFFLOAD.around(Stage3, "update_fp32_grad_for_param_vectorized")
def with_fp32_gradients(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.offloaded_update is not None:
        self.offloaded_update.gradients.upcast()
    return stock(self, *args, **kwargs)
