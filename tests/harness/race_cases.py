"""The races that the fences prevent. Each runs on CUDA with delays, and on the simulator, with and without them."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

from .faults import late_collectives, without_fence
from .models import WIDTH
from .subject import mechanism
from .training import LAYER, make_config, on_stock, train

DEEP = {"hidden": (WIDTH,) * 10, "bias": False}
SLOT_BYTES = 4 * 2 * LAYER
ONE_BLOCK = {"reduce_bucket_size": 2 * LAYER}
TWO_BLOCKS = {"reduce_bucket_size": 4 * LAYER}


class RaceCase(NamedTuple):
    config: dict
    model: dict
    remove_fence: Callable
    late: tuple = ()

    def reference(self):
        calm = {key: value for key, value in self.model.items() if "stall" not in key and key != "streams"}
        return train(on_stock(self.config, overlap_comm=False), calm)

    def run(self, fenced):
        late = late_collectives(self.late, 20) if self.late else contextlib.nullcontext()
        # The hooks that stall look at no gradient, and the buckets that hooks get would have more waits.
        unhooked = mock.patch.object(
            mechanism("guards.backward_hooks").HookWatch, "gradient_arrived", lambda *_: False
        )
        with late, unhooked, contextlib.nullcontext() if fenced else self.remove_fence():
            return train(self.config, self.model, expect_fix=True)


def _without_record_stream():
    return without_fence("record_stream", "bucket_sender._let_go")


def _budgeted(stage, bucket, slots):
    return make_config(stage, bucket, {"reduce_budget": slots * SLOT_BYTES})


REDUCTIONS = ("all_reduce", "reduce")
ZERO3 = make_config(3)

RACE_CASES = {
    "overwrite_5606_stage1": RaceCase(_budgeted(1, ONE_BLOCK, 100), DEEP, _without_record_stream, REDUCTIONS),
    "overwrite_5606_stage2": RaceCase(_budgeted(2, ONE_BLOCK, 100), DEEP, _without_record_stream, REDUCTIONS),
    "several_producers_8061": RaceCase(
        _budgeted(2, TWO_BLOCKS, 100),
        {**DEEP, "streams": 4, "hook_stall_ms": 60},
        lambda: without_fence("wait_stream", "bucket_sender._readable"),
    ),
    "reduced_before_it_is_ready": RaceCase(
        _budgeted(2, ONE_BLOCK, 100),
        {**DEEP, "hook_stall_ms": 60},
        lambda: without_fence("wait_stream", "bucket_sender._launching"),
    ),
    "offloaded_before_it_is_reduced": RaceCase(
        _budgeted(2, {**ONE_BLOCK, "offload_optimizer": {"device": "cpu"}}, 0),
        DEEP,
        lambda: without_fence("wait_event", "host_copies._copy_after"),
        REDUCTIONS,
    ),
    "zero3_weight_memory_reused_early": RaceCase(
        ZERO3, {"bias": False, "forward_stall_ms": 20}, lambda: without_fence("wait_stream", "all_gather.start")
    ),
    "zero3_weight_read_early": RaceCase(
        ZERO3,
        {"bias": False},
        lambda: without_fence("wait_event", "all_gather._add_reader"),
        ("all_gather_into_tensor",),
    ),
    "zero3_gradient_memory_reused_early": RaceCase(
        # With persistent weights no gather waits behind the late reductions, and only gradients free any memory.
        make_config(
            3, {"reduce_bucket_size": LAYER, "stage3_param_persistence_threshold": LAYER}, {"reduce_budget": 0}
        ),
        {"bias": False},
        lambda: without_fence("wait_event", "inflight_queue.release"),
        ("reduce_scatter_tensor",),
    ),
}
