"""What doesn't wait: backward runs on past a reduction until the budget or the device's memory is spent."""

import contextlib
import io
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.faults import with_room
from harness.lifetimes import step
from harness.models import WIDTH, Experts, Stack
from harness.race_cases import DEEP, ONE_BLOCK, SLOT_BYTES
from harness.subject import mechanism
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
from harness.variants import FIXED, variant
from simulator import simulate

from deepspeed_overlay.observe.recorder import facts_of

BLOCKS = len(DEEP["hidden"])
REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter_tensor")
ROOMY = {"reduce_budget": "1GB"}  # a model this small leaves no room under its peak


def is_reduction(operation):
    return operation.name in REDUCTIONS and "rank_sync" not in operation.source


def traced_micro_batch(config, model=DEEP, warm_up=2):
    """The operations of a forward and backward after warm-up, and the device-wide syncs in them."""
    with simulate("late") as device, with_room(), engine_for(config, model) as engine:
        *earlier_batches, batch = batches(warm_up + 1, engine.get_data_types()[0])
        for earlier in earlier_batches:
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
        if is_reduction(operation):
            launched.append(operation)
        elif operation.name == "tanh_backward":
            counts.append(sum(not operation.waits_for(reduction) for reduction in launched))
    return counts


def budgeted(stage, slots, bucket=ONE_BLOCK):
    return make_config(stage, bucket, {"reduce_budget": slots * SLOT_BYTES}, gradient_accumulation_steps=1)


class TestZero12(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("stage", [1, 2])
    def test_backward_waits_for_nothing_within_the_budget(self, stage):
        assert reductions_in_flight(traced_micro_batch(budgeted(stage, BLOCKS))[0]) == list(range(BLOCKS))

    def test_nor_does_a_compiled_backward(self):
        def compiled():
            model = Stack(**DEEP)
            for block in model.blocks:
                block.compile(backend="aot_eager")
            return model

        with torch.compiler.set_stance("default"), engine_for(budgeted(2, BLOCKS), compiled) as engine:
            step(engine)  # the compiler can't trace under the simulator
            counts = reductions_in_flight(traced_micro_batch(budgeted(2, BLOCKS), compiled)[0])
        torch.compiler.reset()
        assert counts == list(range(BLOCKS))

    def test_stock_waits_at_every_launch(self):
        assert max(reductions_in_flight(traced_micro_batch(on_stock(budgeted(2, BLOCKS)))[0])) == 1

    @pytest.mark.parametrize(("slots", "most"), [(0, 1), (2, 2), (3, 3), (5, 5)])
    def test_spent_budget_waits_for_the_oldest_only(self, slots, most):
        counts = reductions_in_flight(traced_micro_batch(budgeted(2, slots))[0])
        assert counts == [min(block, most) for block in range(BLOCKS)]

    def test_oversized_gradients_count(self):
        config = {**budgeted(2, 3, {"reduce_bucket_size": LAYER // 2}), "gradient_accumulation_steps": 2}
        counts = reductions_in_flight(traced_micro_batch(config, warm_up=3)[0])  # an owner keeps those of the first
        assert max(counts) == 6, counts  # two weights to a block

    @pytest.mark.parametrize("bucket", [LAYER, LAYER // 2], ids=["slots", "oversized"])
    def test_fits_where_stock_fits(self, bucket):
        config = budgeted(2, 100, {"reduce_bucket_size": bucket})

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


PATHS = [
    (name, stage)
    for name in ("plain", "not_contiguous", "not_contiguous_fp32_sums", "reduce_to_owner", "all_reduce", "autocast")
    + (
        "optimizer_offload",
        "offload_unpinned",
        "overlap_unset",
        "offload_fp32_sums",
        "fp32_accumulation",
        "fp16_with_fp32_sums",
        "reentrant",
        "muon",
    )
    for stage in FIXED[name][0]
    if stage < 3
]


class TestPaths(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize(("name", "stage"), PATHS)
    def test_backward_waits_for_no_reduction(self, name, stage):
        config, model = variant(FIXED, name, stage)
        config["zero_overlay"] = ROOMY
        operations, syncs = traced_micro_batch(config, {**model, "streams": 0}, warm_up=3)  # a step's last
        reductions = [operation for operation in operations if is_reduction(operation)]
        last = [operation for operation in operations if operation.name == "tanh_backward"][-1]
        assert operations.index(reductions[1]) < operations.index(last)
        assert not any(map(last.waits_for, reductions))
        assert syncs == []

    def test_the_last_reductions_run_under_the_next_forward(self):
        config = {**make_config(2), "timers": {"throughput": {"enabled": True}}}
        with simulate() as device, engine_for(config) as engine:
            for batch in batches(7):  # the timer starts to synchronize in the third step
                forward_backward(engine, batch)
                engine.step()
            deferred = [operation for operation in device.timeline.operations if is_reduction(operation)][-1]
            engine(batch)
            blocks = [operation for operation in device.timeline.operations if operation.name == "tanh"]
            assert not blocks[-2].waits_for(deferred)

    @pytest.mark.parametrize("name", ["plain", "optimizer_offload", "fp32_accumulation"])
    def test_the_recorder_tells_the_forecast_whether_reductions_are_deferred(self, name):
        with simulate() as device, engine_for(*variant(FIXED, name, 2)) as engine:
            for batch in batches(3, engine.get_data_types()[0]):
                forward_backward(engine, batch)
                engine.step()
            last = [operation for operation in device.timeline.operations if is_reduction(operation)][-1]
            torch.tanh(batch)
            assert device.timeline.operations[-1].waits_for(last) == facts_of(engine, 0)["each_backward_waits"]

    @pytest.mark.parametrize("checkpointing", [None, "non_reentrant"])
    def test_deferred_reductions_go_on_until_the_activations_need_their_memory(self, checkpointing):
        def two_micro_batches(call):
            with simulate() as device, engine_for(make_config(2, ONE_BLOCK), model) as engine:
                batch = torch.ones(128, WIDTH)
                for _ in range(3):
                    engine.backward(call(engine)(batch))
                    engine.step()
                deferred = [operation for operation in device.timeline.operations if is_reduction(operation)]
                first = len(device.timeline.operations)
                device.reset_peak_memory_stats()
                call(engine)(batch)
                assert not any(module._forward_pre_hooks for module in engine.module.blocks)
            blocks = [operation for operation in device.timeline.operations[first:] if operation.name == "tanh"]
            return [
                sum(not block.waits_for(earlier) for earlier in deferred) for block in blocks
            ], device.memory.peak_bytes

        model = {**DEEP, "checkpointing": checkpointing}
        with mock.patch.object(torch._dynamo.convert_frame, "FRAME_COUNTER", 0):  # other tests compile
            in_flight, peak = two_micro_batches(lambda engine: engine)
            unwatched, unwatched_peak = two_micro_batches(lambda engine: engine.forward)
        assert max(unwatched) <= 2
        assert in_flight[0] > 2 >= in_flight[-1], in_flight
        assert peak <= unwatched_peak

    def test_an_oversized_gradient_leaves_at_once(self):
        operations, _ = traced_micro_batch(budgeted(2, 100, {"reduce_bucket_size": LAYER // 2}))
        assert reductions_in_flight(operations)[0] == 1  # the last layer's, before the next gradient exists

    def test_a_large_gradient_is_copied_once(self):
        operations, _ = traced_micro_batch(budgeted(2, 100, {"reduce_bucket_size": LAYER}))
        ours = [operation.name for operation in operations if "zero12" in operation.source]
        assert ours.count("div") == 2 * BLOCKS and not {"cat", "clone"} & set(ours)


def halved_and_restored(budget, device, retries):
    """The budget after each step. A step has an allocator retry if its number is among `retries`."""
    sizes = []
    for number in range(60):
        budget.add(mechanism("common.inflight_queue").FreedBucket(0, device.current_stream().record_event()))
        device.memory.retries += number in retries
        budget.end_step()
        sizes.append(budget.nbytes)
    return sizes


class TestBackingOff(DistributedTest):
    device = "cpu"

    def test_an_automatic_budget_keeps_stocks_bytes_says_so_once_and_recovers(self):
        with simulate() as device, contextlib.redirect_stdout(io.StringIO()) as log:
            budget = mechanism("zero12.reduce_budget").ReduceBudget(1600, stock_bytes=200)
            budgets = halved_and_restored(budget, device, range(6))
        assert budgets[:6] == [800, 400, 200, 200, 200, 200] and budgets[-1] == 1600
        assert log.getvalue().count("fewer gradients in flight") == (dist.get_rank() == 0)

    def test_the_users_budget_stands(self):
        with simulate() as device:
            assert set(
                halved_and_restored(mechanism("zero12.reduce_budget").ReduceBudget(1600), device, range(6))
            ) == {1600}


class TestScriptsCollectives(DistributedTest):
    """NCCL orders the calls of one communicator, and nothing but streams orders those of two."""

    device = "cpu"

    def test_the_reductions_that_outlast_a_backward_end_in_the_default_group(self):
        with simulate() as device, engine_for(make_config(2)) as engine:
            step(engine, 2)
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                step(engine, 1)
            *earlier, last = (operation for operation in device.timeline.operations if operation.name in REDUCTIONS)
        assert all_reduce.call_args.kwargs.get("group") is None and all(map(last.waits_for, earlier))

    def test_none_outlasts_it_once_the_script_has_used_a_group_of_its_own(self):
        with simulate() as device, engine_for(make_config(2)) as engine:
            group, total = torch.distributed.new_group(), torch.ones(1)
            for _ in range(3):
                step(engine, 1)
                dist.all_reduce(total, group=group)
            *earlier, last = (operation for operation in device.timeline.operations if operation.name in REDUCTIONS)
        assert all(map(last.waits_for, earlier))

    @pytest.mark.parametrize(("overlap", "is_ordered"), [(None, True), (True, False)])
    def test_one_in_backward_waits_for_the_buckets_unless_the_config_asks_for_overlap(self, overlap, is_ordered):
        def communicate():
            dist.all_reduce(torch.ones(1))
            *earlier, last = (operation for operation in device.timeline.operations if operation.name in REDUCTIONS)
            ordered.append(all(map(last.waits_for, earlier)))

        mark, ordered = mechanism("common.backward_marks").mark, []
        with simulate() as device, engine_for(make_config(2, {"overlap_comm": overlap}, ROOMY)) as engine:
            block = engine.module.blocks[1]
            block.forward = lambda x: mark(type(block).forward(block, x), communicate)
            step(engine, 4)
        assert ordered == [is_ordered] * 4


class TestExpertParallelism(DistributedTest):
    device = "cpu"
    world_size = 4

    def test_backward_waits_for_no_reduction(self):
        operations, syncs = traced_micro_batch(make_config(2, ONE_BLOCK, ROOMY), Experts, warm_up=1)
        launched = [index for index, operation in enumerate(operations) if is_reduction(operation)]
        last = max(index for index, operation in enumerate(operations) if operation.name == "tanh_backward")
        assert reductions_in_flight(operations)[-1] == sum(index < last for index in launched) > 4
        assert syncs == []

    def test_no_reduction_runs_beside_the_collectives_of_the_next_forward(self):
        with simulate() as device, engine_for(make_config(2, ONE_BLOCK), Experts) as engine:
            forward_backward(engine, batches(1)[0])
            engine.step()
            first = len(device.timeline.operations)
            engine(batches(1)[0])
        deferred = [operation for operation in device.timeline.operations[:first] if is_reduction(operation)][-1]
        exchanges = [operation for operation in device.timeline.operations[first:] if "all_to_all" in operation.name]
        assert exchanges[0].waits_for(deferred)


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
