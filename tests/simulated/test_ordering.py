"""What doesn't wait: backward runs on past a reduction until the budget or the device's memory is spent."""

import pytest
from harness import DistributedTest
from harness.race_cases import DEEP, ONE_BLOCK, SLOT_BYTES
from harness.training import (
    LAYER,
    assert_same,
    batches,
    engine_for,
    forward_backward,
    make_config,
    on_stock,
    train,
)
from simulator import simulate

BLOCKS = len(DEEP["hidden"])
REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter_tensor")


def traced_micro_batch(config, model=DEEP):
    """The operations of a forward and backward after warm-up, and the device-wide syncs in them."""
    with simulate("late") as device, engine_for(config, model) as engine:
        *warm_up, batch = batches(3, engine.get_data_types()[0])
        for earlier in warm_up:
            forward_backward(engine, earlier)
            engine.step()
        first = len(device.timeline.operations)
        forward_backward(engine, batch)
        syncs = [source for position, source in device.timeline.device_syncs if position > first]
        return device.timeline.operations[first:], syncs


def reductions_in_flight(operations):
    """For each block's backward, how many of the reductions launched so far it doesn't wait for."""
    launched, counts = [], []
    for operation in operations:
        if operation.name in REDUCTIONS:
            launched.append(operation)
        elif operation.name == "tanh_backward":
            counts.append(sum(not operation.waits_for(reduction) for reduction in launched))
    return counts


def ring(stage, slots, bucket=ONE_BLOCK):
    return make_config(stage, bucket, {"reduce_budget": slots * SLOT_BYTES}, gradient_accumulation_steps=1)


class TestRing(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("stage", [1, 2])
    def test_backward_waits_for_nothing_within_the_budget(self, stage):
        assert reductions_in_flight(traced_micro_batch(ring(stage, BLOCKS))[0]) == list(range(BLOCKS))

    def test_stock_waits_at_every_launch(self):
        assert max(reductions_in_flight(traced_micro_batch(on_stock(ring(2, BLOCKS)))[0])) == 1

    @pytest.mark.parametrize(("slots", "most"), [(0, 1), (2, 1), (3, 2), (5, 4)])
    def test_spent_budget_waits_for_the_oldest_only(self, slots, most):
        counts = reductions_in_flight(traced_micro_batch(ring(2, slots))[0])
        assert counts == [min(block, most) for block in range(BLOCKS)]

    def test_oversized_gradients_count(self):
        counts = reductions_in_flight(traced_micro_batch(ring(2, 3, {"reduce_bucket_size": LAYER // 2}))[0])
        assert max(counts) == 6  # two weights to a slot's worth of bytes

    @pytest.mark.parametrize("bucket", [LAYER, LAYER // 2], ids=["slots", "oversized"])
    def test_fits_where_stock_fits(self, bucket):
        config = ring(2, 100, {"reduce_bucket_size": bucket})

        def capped(engine, batch):
            before = device.memory_allocated()
            device.reset_peak_memory_stats()
            device.memory.capacity = before + room
            loss = forward_backward(engine, batch)
            device.memory.capacity = float("inf")
            needed.append(device.memory.peak_bytes - before)
            return loss

        needed, room = [], float("inf")
        with simulate("early") as device:  # where stock needs least
            expected = train(on_stock(config), DEEP, micro_step=capped)
        room = max(needed)
        with simulate("late") as device:
            run = train(config, DEEP, micro_step=capped, expect_fix=True)
        assert device.memory.retries > 0, "the ring never met the limit"
        assert_same(run, expected)


class TestZero3(DistributedTest):
    device = "cpu"

    def test_no_device_wide_sync(self):
        assert traced_micro_batch(make_config(3))[1] == []

    def test_gathers_run_under_compute(self):
        operations, _ = traced_micro_batch(make_config(3))
        gathers = [operation for operation in operations if operation.name == "all_gather_into_tensor"]
        products = [operation for operation in operations if operation.name == "mm"]
        exposed = [g for g in gathers if all(g.waits_for(p) or p.waits_for(g) for p in products)]
        assert len(gathers) > BLOCKS
        assert exposed == gathers[:1], [gathers.index(gather) for gather in exposed]
