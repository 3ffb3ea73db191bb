"""compare's verdict on the weights, from real engines and from made-up samples."""

import json
import math
import random

import pytest
import torch
from harness import DistributedTest
from harness.training import batches, engine_for, make_config, on_stock

from deepspeed_overlay.compare.job import Job, Machine, Model, RankResult, Run, Sample, Weights
from deepspeed_overlay.compare.weights import compare_weights
from deepspeed_overlay.observe.weights import WeightWatch

BF16 = {"bf16": {"enabled": True}}


def make_job(ranks=2, **config):
    return Job(Model(None, False, 8, 16, 4), Machine(0), config, ranks)


def runs_of(config, *changes):
    """Trains once. Returns what compare would see then, and after each change to the engine."""
    with engine_for(config) as engine:
        watch, runs = WeightWatch(engine), []
        for batch in batches(4, engine.get_data_types()[0]):
            engine.backward(engine(batch))
            engine.step()
        for change in (lambda _: None, *changes):
            change(engine)
            ranks = [None] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(ranks, json.dumps(watch.results(engine)))
            empty = {"losses": [], "peak_bytes": None, "skipped_steps": 0}
            runs.append(Run([RankResult.measured([], json.loads(own), **empty) for own in ranks], []))
    return runs


def flip_a_bit(tensor):
    """On the last rank only."""
    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        tensor.data.view(-1).view(torch.uint8)[0] ^= 1


def first_weight(engine):
    param = next(engine.module.parameters())
    return getattr(param, "ds_tensor", param)


def first_master(engine):
    optimizer = engine.optimizer
    return (getattr(optimizer, "fp32_partitioned_groups_flat", None) or optimizer.single_partition_of_fp32_groups)[0]


class TestTwoRanks(DistributedTest):
    @pytest.mark.parametrize("stage", [1, 2, 3])
    @pytest.mark.parametrize("tensor", ["first_weight", "first_master"])
    def test_one_bit_on_one_rank_is_a_difference(self, stage, tensor):
        config = make_config(stage, **BF16)
        (stock,) = runs_of(on_stock(config))
        fixed, flipped = runs_of(config, lambda engine: flip_a_bit(globals()[tensor](engine)))
        assert compare_weights(make_job(**config), stock, fixed).text.startswith("equal bit for bit")
        assert compare_weights(make_job(**config), stock, flipped).agree is False


class TestThreeRanks(DistributedTest):
    world_size = 3

    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("precision", [{}, BF16], ids=["fp32", "bf16"])
    def test_rounding_passes_and_a_wrong_tensor_is_named(self, stage, precision):
        config = make_config(stage, **precision)
        (stock,) = runs_of(on_stock(config))
        fixed, wrong = runs_of(config, lambda engine: first_weight(engine).data.mul_(2))
        assert compare_weights(make_job(3, **config), stock, fixed).agree is True
        verdict = compare_weights(make_job(3, **config), stock, wrong)
        assert verdict.agree is False and "above all in " in verdict.text

    def test_the_padding_of_a_shard_doesnt_count(self):
        def fill_the_padding(engine):
            padded = [param for param in engine.module.parameters() if param.ds_numel % 3]
            assert padded
            for param in padded if torch.distributed.get_rank() == 2 else ():
                param.ds_tensor.data[-1] = math.nan

        before, after = runs_of(make_config(3), fill_the_padding)
        assert compare_weights(make_job(3), before, after).text.startswith("equal bit for bit")


def made_up(error=0.0, step=1e-5, last=None, seed=0, unread=0):
    """200 tensors of size 0.02, whose values each move by `step`, give or take the share `error` of that."""
    noise, samples = random.Random(seed), {}
    for index in range(200):
        ends = [0.02 + step * (1 + error * noise.choice([-1, 1])) for _ in range(16)]
        samples[f"w{index}"] = Sample(2**-23, [0.02] * 16, last(ends) if last and index == 199 else ends)
    return Run([RankResult([], None, 0, 0, weights=Weights(str(hash(str(samples))), samples, unread))], [])


@pytest.mark.parametrize(
    ("ranks", "config", "fixed", "agree", "text"),
    [
        (2, {}, {}, True, "bit for bit"),
        (2, {}, {"error": 1e-9}, False, "DIFFERENT (in last bits or outside the sample"),
        (8, {}, {"error": 0.005}, True, "within rounding (they differ by 0.5% of what training changed"),
        (8, {}, {"error": 0.05}, False, "DIFFERENT (by 5% of"),
        (8, BF16, {"error": 0.05}, True, "within rounding"),
        (8, BF16, {"step": 2e-5}, False, "DIFFERENT (by 100% of"),  # though the weights differ by only 0.05%
        (8, BF16, {"last": lambda ends: [0.02] * 16}, False, "above all in w199"),  # it was never updated
        (8, BF16, {"last": lambda ends: [0.04 - end for end in ends]}, True, "within rounding"),  # Adam on noise
        (8, {}, {"last": lambda ends: ends[1:] + [math.nan]}, False, "w199 is not finite with the fixes"),
    ],
)
def test_verdict(ranks, config, fixed, agree, text):
    verdict = compare_weights(make_job(ranks, **config), made_up(), made_up(**fixed))
    assert verdict.agree is agree and text in verdict.text, verdict


@pytest.mark.parametrize(
    ("again", "fixed", "agree", "text"),
    [
        (0, 0.001, False, "though stock repeats its own"),
        (0.001, 0.002, True, "within rounding, and the job isn't repeatable"),
        (0.008, 0.02, None, "isn't repeatable"),
        (0.5, 0, None, "isn't repeatable"),
        (0.001, 0.5, False, "DIFFERENT, beyond rounding"),
    ],
)
def test_stock_is_compared_with_itself_first(again, fixed, agree, text):
    verdict = compare_weights(make_job(), made_up(), made_up(fixed, seed=1), made_up(again, seed=2))
    assert verdict.agree is agree and text in verdict.text, verdict


@pytest.mark.parametrize(("options", "text"), [({"step": 0}, "changed none"), ({"unread": 1}, "weren't read")])
def test_equal_weights_prove_nothing_if_none_moved_or_some_are_unread(options, text):
    verdict = compare_weights(make_job(), made_up(**options), made_up(**options))
    assert verdict.agree is None and text in verdict.text
