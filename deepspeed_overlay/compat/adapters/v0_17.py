"""DeepSpeed 0.17: one bucket for every dtype, a running sum that scripts can read, and leaves hooked in forward."""

import contextlib
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stage2

from ...fixes.common import upstream_state
from ...fixes.repairs import leaf_gradients
from ...seams import ANY, FREE, OFFLOAD, RELEASE, RING, Stock, mangled
from ..obstacles import LAST_TO_SHOW_ITS_RUNNING_SUM

_BUCKET = mangled(Stage3, "__ipg_bucket_flat_buffer")


def _destroy_if_owned(self: Any) -> None:
    if vars(self).get("_owned_by_its_model"):
        with contextlib.suppress(Exception):  # it asks for the rank, and the process group may have gone
            self.destroy()


FREE.up_to("0.17.0").supply(DeepSpeedEngine, "__del__", _destroy_if_owned)
OFFLOAD.up_to("0.17.0").move(
    Stage2, "update_offload_overflow_tracker_for_param_grad", "update_overflow_tracker_for_param_grad"
)


def _drop_the_bucket(optimizer: Any) -> None:
    setattr(optimizer, _BUCKET, torch.empty(0))


RING.up_to("0.17.1").supply(Stage2, "get_param_comm_dtype", lambda self, param: self.communication_data_type)
RELEASE.up_to("0.17.1").supply(Stage3, "get_param_comm_dtype", lambda self, param: self.communication_data_type)
RELEASE.up_to("0.17.1").supply(partition_parameters, "get_allgather_dtype", lambda param, shard: shard.dtype)
RELEASE.up_to("0.17.1").replace(upstream_state, "take_over_gradients", _drop_the_bucket)


@FREE.up_to("0.17.1").around(Stage3, "destroy")
def with_a_bucket_to_delete(stock: Stock, self: Any) -> None:
    setattr(self, _BUCKET, None)  # there is none without contiguous_gradients
    stock(self)


ANY.up_to("0.17.4").supply(DeepSpeedEngine, "zenflow", False)

RING.up_to(LAST_TO_SHOW_ITS_RUNNING_SUM).replace(upstream_state, "SHOWS_GRADIENTS_MID_STEP", True)
OFFLOAD.up_to("0.17.5").move(Stage2, "offload_states", None)
RELEASE.up_to("0.17.5").supply(Stage3, "enable_sanity_checks", False)

RELEASE.up_to("0.17.6").replace(leaf_gradients, "put_off_early_leaves", lambda optimizer: None)
RELEASE.up_to("0.17.6").replace(leaf_gradients, "reduce_early_leaves", lambda optimizer: None)


@RELEASE.up_to("0.17.6").around(upstream_state, "take_over_gradients")
def hooking_the_weights_of_leaves(stock: Stock, optimizer: Any) -> None:
    """A leaf's hooks run once its weights are released. The later kind would forbid a write to the leaf's output."""
    stock(optimizer)
    while optimizer._leaf_module_hooks:
        optimizer._leaf_module_hooks.pop().remove()
    for params in optimizer.leaf_parameters.values():
        for param in params:
            hook = param.register_post_accumulate_grad_hook(optimizer.reduce_ready_partitions_and_remove_grads)
            optimizer._grad_acc_hooks.append(hook)
