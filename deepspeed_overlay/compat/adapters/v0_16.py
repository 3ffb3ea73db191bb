"""DeepSpeed 0.16: ``backward`` is one piece, and one of ZeRO-3's hooks can't be removed."""

from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stage2
from torch.utils.hooks import RemovableHandle

from ...fixes.common.released_gradients import set_gradient
from ...seams import ANY, FREE, OFFLOAD, RELEASE, RING, Stock

ANY.up_to("0.16.4").move(DeepSpeedEngine, "_backward_prologue", "backward")
RELEASE.up_to("0.16.4").move(DeepSpeedEngine, "_forward_prologue", None)
RELEASE.up_to("0.16.4").move(DeepSpeedEngine, "_forward_epilogue", None)
RING.up_to("0.16.4").move(Stage2, "process_gradients", None)
RING.up_to("0.16.4").move(Stage2, "setup_buckets", None)
RING.up_to("0.16.4").supply(Stage2, "setup_buckets", lambda self: None)  # backward() counts the backwards itself


@RING.up_to("0.16.4").around(Stage2, "backward")
def without_buckets(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    contiguous = self.contiguous_gradients
    self.contiguous_gradients = contiguous and self.reducer is None
    try:
        return stock(self, *args, **kwargs)
    finally:
        self.contiguous_gradients = contiguous


ANY.up_to("0.16.5").supply(DeepSpeedEngine, "is_deepcompile_enabled", lambda self: False)


@ANY.up_to("0.16.5").around(Stage3, "partition_grads")
def with_gradients_to_drop(stock: Stock, self: Any, params: list[Any], partitions: list[torch.Tensor]) -> Any:
    """It marks each ``.grad`` for its stream, and the fix has taken them, or an unused weight has none."""
    for param, partition in zip(params, partitions, strict=True):
        if param.grad is None:
            set_gradient(param, partition.new_empty(0, dtype=param.dtype))
    return stock(self, params, partitions)


@(RELEASE | FREE).up_to("0.16.5").around(DeepSpeedZeRoOffload, "setup_zero_stage3_hooks")
def noting_the_first_hook(stock: Stock, self: Any) -> None:
    self._start_of_forward_id = RemovableHandle.next_id
    stock(self)


@(RELEASE | FREE).up_to("0.16.5").around(DeepSpeedZeRoOffload, "destroy")
def removing_the_first_hook(stock: Stock, self: Any) -> None:
    """It would keep this engine for as long as the model lives, and begin a pass of it in each forward."""
    stock(self)
    # vars() would make a dict, and one made during a collection saves all that it holds until the next.
    self.module._forward_pre_hooks.pop(getattr(self, "_start_of_forward_id", None), None)


RELEASE.up_to("0.16.8").move(Stage3, "update_fp32_grad_for_param_vectorized", None)
OFFLOAD.up_to("0.16.8").move(Stage3, "update_fp32_grad_for_param_vectorized", None)
