"""DeepSpeed 0.18: the move from a backward that the engine drives to one that hooks drive."""

import types
from typing import Any

from deepspeed.runtime import engine
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stage2

from ...fixes.common import torch_private, upstream_state
from ...seams import ANY, OFFLOAD, RELEASE, RING, Stock

ANY.up_to("0.18.2").move(engine, "register_output_backward_hooks", None)
RING.up_to("0.18.2").move(Stage2, "enter_backward", "backward")
RING.up_to("0.18.2", since="0.16.5").move(Stage2, "setup_buckets", "backward_prologue")
RING.up_to("0.18.2", since="0.16.5").supply(Stage2, "setup_buckets", lambda self: self.backward_prologue())
ANY.up_to("0.18.2").supply(
    Stage2, "low_precision_master_weights_and_grads", property(lambda self: self.fp16_master_weights_and_gradients)
)
RELEASE.up_to("0.18.2").move(Stage3, "backward_epilogue", "overlapping_partition_gradients_reduce_epilogue")


def _drop_gradients(self: Any) -> None:
    for group in self.bit16_groups:
        for param in group:
            param.grad = None


RING.up_to("0.18.4").supply(Stage2, "_clear_param_grad_only", _drop_gradients)
RELEASE.up_to("0.18.4").supply(engine.DeepSpeedEngine, "zero_allgather_sequential", lambda self: False)


def _end_with_the_backward(fix: Any, owner: Any, attachment: str) -> None:
    """These releases end a ``loss.backward()`` in its last weight's hook, while modules are still in backward."""
    seams = fix.up_to("0.18.4", since="0.18.3")

    @seams.around(owner, "enter_backward")
    def enter_backward(stock: Stock, self: Any) -> None:
        stock(self)
        backward = torch_private.backward_id()
        accumulates = torch_private.in_backward() and torch_private.backward_accumulates()
        if getattr(self, attachment) is not None and accumulates and vars(self).get("_ends_with") != backward:
            self._ends_with = backward
            torch_private.after_this_backward(super(owner, self).run_grad_acc_post_hooks)

    @seams.around(owner, "run_grad_acc_post_hooks")
    def run_grad_acc_post_hooks(stock: Stock, self: Any) -> None:
        if getattr(self, attachment) is None:
            stock(self)


ANY.up_to("0.18.4", since="0.18.3").supply(ZeROOptimizer, "_backward_hook_state", types.SimpleNamespace())
_end_with_the_backward(RING, Stage2, "reducer")
_end_with_the_backward(RELEASE, Stage3, "reducer")

RELEASE.up_to("0.18.6").move(Stage3, "should_refresh_expected_hook_count", None)

OFFLOAD.up_to("0.18.9").replace(upstream_state, "ADAM_RECOMPUTES_A_REPEATED_STEP", True)
