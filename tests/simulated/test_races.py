"""The simulator's verdict on the races that tests/unit provokes on a GPU, and on every fixed configuration."""

from unittest import mock

import pytest
import torch
from harness import DistributedTest
from harness.faults import coalescing, without_fence
from harness.lifetimes import step
from harness.models import WIDTH, Block, Experts
from harness.race_cases import RACE_CASES
from harness.scenarios import SCENARIOS, Routed, with_block
from harness.training import LAYER, assert_same, engine_for, fixes_of, make_config, on_any_rank, on_stock, train
from harness.variants import FIXED, FP32_SUMS, GRANULAR, KEPT_STOCK, OFFLOAD, UNEVEN, cases, steps_for, variant
from simulator import RaceError, simulate


class TestKnownRaces(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("name", RACE_CASES)
    def test_fenced(self, name):
        with simulate():
            run = RACE_CASES[name].run(fenced=True)
        assert_same(run, RACE_CASES[name].reference())

    @pytest.mark.parametrize("name", RACE_CASES)
    def test_flagged_without_its_fence(self, name):
        flagged = False
        try:
            with simulate():
                RACE_CASES[name].run(fenced=False)
        except RaceError:
            flagged = True
        assert on_any_rank(flagged)


class TestVariants(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize(("name", "stage"), cases(FIXED))
    def test_no_race(self, name, stage):
        config, model = variant(FIXED, name, stage)
        steps = steps_for(name)
        expected = train(on_stock(config, overlap_comm=False), model, steps)
        for query in ("late", "early"):
            with simulate(query):
                run = train(config, model, steps, expect_fix=True)
            assert_same(run, expected)

    @pytest.mark.parametrize("name", ["plain", "uneven_sizes", "side_streams", "non_reentrant", "saved_views"])
    def test_no_race_in_coalesced_gathers(self, name):
        config, model = variant(FIXED, name, 3)
        config["zero_optimization"]["stage3_prefetch_bucket_size"] = 8 * LAYER
        with simulate() as device, coalescing():
            run = train(config, model, expect_fix=True)
        assert sum(operation.name.endswith("coalesced") for operation in device.timeline.operations) > 4
        assert_same(run, train(on_stock(config, overlap_comm=False), model))

    def test_a_groups_member_on_a_stream_that_is_joined_later(self):
        def forward(block, x):
            hidden = torch.tanh(block.up(x))
            side.wait_stream(device.current_stream())
            hidden.record_stream(side)
            with device.stream(side), torch.no_grad():
                block.down(hidden)
            return x + hidden

        config = make_config(3, {"stage3_prefetch_bucket_size": 4 * LAYER})
        with simulate() as device, mock.patch.object(Block, "forward", forward):
            side = device.Stream()
            train(config, {"bias": False})

    def test_a_coalesced_gather_is_flagged_without_its_fence(self):
        config = make_config(3, {"stage3_prefetch_bucket_size": 8 * LAYER})
        unfenced = without_fence("wait_event", "all_gather._add_reader")
        with pytest.raises(RaceError), simulate() as device, coalescing(), unfenced:
            train(config, {"bias": False, "hidden": (WIDTH,) * 4})
        assert any(race.earlier.operation.name.endswith("coalesced") for race in device.memory.races)

    @pytest.mark.parametrize(("name", "stage"), cases(SCENARIOS))
    def test_scenario(self, name, stage):
        _, micro_step, model = SCENARIOS[name]
        config = make_config(stage)
        # Stock is right about some of these only with one bucket, and with no prefetch.
        calm = on_stock(config, overlap_comm=False, stage3_prefetch_bucket_size=0, reduce_bucket_size=10**5)
        expected = train(calm, model, 3, micro_step)
        with simulate():
            run = train(config, model, 3, micro_step, expect_fix=True)
        assert_same(run, expected)

    def test_ranks_whose_gradients_come_in_other_orders(self):
        config, model = make_config(3, {"reduce_bucket_size": 1}), with_block(lambda: Routed(Block(7, False)))
        expected = train(on_stock(config, overlap_comm=False, reduce_bucket_size=10**5), model)  # which sorts a bucket
        with simulate():
            run = train(config, model)
        torch.testing.assert_close(run, expected)


class TestStock(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("stage", [1, 2])
    def test_zero12_has_no_race(self, stage):
        with simulate():
            train(on_stock(make_config(stage)), UNEVEN, expect_fix=False)

    def test_zero3_gathers_race_the_optimizer(self):
        with pytest.raises(RaceError, match="stage3.py"), simulate():
            train(on_stock(make_config(3)))


HPZ_OFFLOAD = {"zero_hpz_partition_size": 2, "offload_param": OFFLOAD, "offload_optimizer": OFFLOAD}
STANDING_DOWN = {
    "all_reduce": (variant(KEPT_STOCK, "all_reduce", 3)[0], None),
    "all_reduce_fetch": (variant(KEPT_STOCK, "all_reduce_fetch", 3)[0], None),
    "all_reduce_with_leaves": (make_config(3, {"reduce_scatter": False}), {"leaves": [2, 3]}),
    "all_reduce_granular": (make_config(3, {"reduce_scatter": False, **GRANULAR}), None),
    "all_reduce_offload": (make_config(3, {"reduce_scatter": False, "offload_optimizer": OFFLOAD}), None),
    "hpz_with_parameter_offload": (make_config(3, HPZ_OFFLOAD), None),
    "muon": (make_config(3, {"reduce_scatter": False}, **FIXED["muon"][1]), None),
    "wide_sums": (make_config(1, **FP32_SUMS), None),
    "experts_not_contiguous": (make_config(1, {"contiguous_gradients": False}), Experts),
}
ONE_RANK = {"plain": {}, "granular": GRANULAR, "offload": {"offload_param": OFFLOAD, "offload_optimizer": OFFLOAD}}


class TestWhereAFixStandsDown(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("name", STANDING_DOWN)
    def test_no_race_on_stocks_paths(self, name):
        with simulate(), engine_for(*STANDING_DOWN[name]) as engine:
            assert not fixes_of(engine) and step(engine, 6).isfinite()


class TestOneRank(DistributedTest):
    device = "cpu"
    world_size = 1

    @pytest.mark.parametrize("name", ONE_RANK)
    def test_no_race(self, name):
        with simulate():
            train(make_config(3, ONE_RANK[name]), steps=3, expect_fix=name == "offload")
