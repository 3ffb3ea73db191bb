"""The races that the fences prevent. Each runs on CUDA with delays, and on the simulator, with and without them."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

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
        unhooked = mock.patch.object(mechanism("common.hook_watch").HookWatch, "gradient_arrived", lambda _: False)
        with late, unhooked, contextlib.nullcontext() if fenced else self.remove_fence():
            return train(self.config, self.model, expect_fix=True)


def _only_the_flushing_producer():
    """The reduction stream's wait as it was before #8061 was fixed."""
    real, real_flush = DeepSpeedZeroOptimizer.average_tensor, DeepSpeedZeroOptimizer.reduce_ipg_grads
    flusher = []

    def average_tensor(self, tensor, dtype):
        events = self.ipg_buckets[dtype].ready_events
        for producer in [producer for producer in events if producer != flusher[0]]:
            del events[producer]
        real(self, tensor, dtype)

    def reduce_ipg_grads(self, *args, **kwargs):
        flusher[:] = [get_accelerator().current_stream()]
        real_flush(self, *args, **kwargs)

    return mock.patch.multiple(
        DeepSpeedZeroOptimizer, average_tensor=average_tensor, reduce_ipg_grads=reduce_ipg_grads
    )


def _only_the_first_writer():
    slot_class = mechanism("reduce_ring.buffer_ring").Slot
    real = slot_class.wait_until_writable

    def wait_until_writable(slot):
        if not vars(slot).get("written"):
            real(slot)
        slot.written = True

    return mock.patch.object(slot_class, "wait_until_writable", wait_until_writable)


def _no_slot_fence():
    return without_fence("wait_event", "buffer_ring.wait_until_writable")


def _no_hand_back():
    return without_fence("record_stream", "buffer_ring._hand_back", "stage_1_and_2._record_gradient_stream")


def _ring(stage, bucket, slots):
    return make_config(stage, bucket, {"reduce_budget": slots * SLOT_BYTES})


REDUCTIONS = ("all_reduce", "reduce")
ZERO3 = make_config(3)

RACE_CASES = {
    "overwrite_5606_stage1": RaceCase(_ring(1, ONE_BLOCK, 0), DEEP, _no_slot_fence, REDUCTIONS),
    "overwrite_5606_stage2": RaceCase(_ring(2, ONE_BLOCK, 0), DEEP, _no_slot_fence, REDUCTIONS),
    "several_producers_8061": RaceCase(
        _ring(2, TWO_BLOCKS, 100), {**DEEP, "streams": 4, "hook_stall_ms": 60}, _only_the_flushing_producer
    ),
    "later_writer_on_another_stream": RaceCase(
        # Three weights to a bucket: one block's last weight opens a slot, and the next block writes the rest.
        _ring(2, {"reduce_bucket_size": 3 * LAYER}, 0),
        {**DEEP, "streams": 10},
        _only_the_first_writer,
        REDUCTIONS,
    ),
    "rapid_reuse_of_owned_slots": RaceCase(
        _ring(2, {"reduce_bucket_size": LAYER}, 1.5), DEEP, _no_slot_fence, REDUCTIONS
    ),
    "rapid_reuse_of_borrowed_slots": RaceCase(
        # On this route the bucket is tagged for the reduction stream in two places only.
        _ring(2, {"reduce_bucket_size": LAYER, "reduce_scatter": False}, 4),
        DEEP,
        _no_hand_back,
        REDUCTIONS,
    ),
    "zero3_weight_memory_reused_early": RaceCase(
        ZERO3, {"bias": False, "forward_stall_ms": 20}, lambda: without_fence("wait_stream", "gather.start")
    ),
    "zero3_weight_read_early": RaceCase(
        ZERO3, {"bias": False}, lambda: without_fence("wait_event", "gather.wait"), ("all_gather_into_tensor",)
    ),
    "zero3_gradient_memory_reused_early": RaceCase(
        # With persistent weights no gather waits behind the late reductions, and only gradients free any memory.
        make_config(
            3, {"reduce_bucket_size": LAYER, "stage3_param_persistence_threshold": LAYER}, {"reduce_budget": 0}
        ),
        {"bias": False},
        lambda: without_fence("wait_event", "release_queue._release"),
        ("reduce_scatter_tensor",),
    ),
}
