"""Seeded random jobs with twists: no race, and the weights of stock with no overlap. RANDOM_JOBS sets how many."""

import contextlib
import os
import random

import pytest
import torch
from harness import DistributedTest
from harness.faults import coalescing
from harness.models import WIDTH
from harness.older_releases import is_at_most
from harness.training import LAYER, assert_same, make_config, on_stock, train
from harness.twists import TWISTS, twisted
from simulator import simulate

SMALLEST = 1 if is_at_most("0.19.5") else 0  # these releases refuse an empty weight


def draw(seed):
    rng = random.Random(seed)
    stage = rng.choice([1, 2, 3])
    hidden = [WIDTH] + [
        rng.choice([SMALLEST, 1, 7, WIDTH, WIDTH, 3 * WIDTH + 1, 6 * WIDTH]) for _ in range(rng.randint(2, 5))
    ]

    def some_blocks(eligible=lambda size: True):
        return [index for index, size in enumerate(hidden) if index and eligible(size) and rng.random() < 0.2]

    model = {
        "hidden": hidden,
        "bias": rng.random() < 0.5,
        "streams": rng.choice([0, 0, 2, 3]),
        "checkpointing": rng.choice([None, None, "non_reentrant"]),
        "saves_view": rng.random() < 0.3,
        "tied": some_blocks(lambda size: size == WIDTH),
        "skipped": some_blocks(),
    }
    model["frozen"] = [index for index in some_blocks() if index not in model["tied"]]
    zero = {
        "reduce_bucket_size": rng.choice([1, WIDTH + 1, LAYER, 2 * LAYER + 3, 100 * LAYER]),
        "stage3_prefetch_bucket_size": rng.choice([0, LAYER, 100 * LAYER]),
        "stage3_param_persistence_threshold": rng.choice([0, WIDTH]),
        "stage3_max_reuse_distance": rng.choice([0, 10**9]),
    }
    sizes = ["auto", 0, 4 * LAYER, 24 * LAYER, "1GB"]
    overlay = {"reduce_budget": rng.choice(sizes), "prefetch_budget": rng.choice(sizes)}
    config = make_config(stage, zero, overlay, gradient_accumulation_steps=rng.randint(1, 3))
    twists = {
        name: [micro_batch for micro_batch in range(6) if rng.random() < 0.4]
        for name, (stages, _) in TWISTS.items()
        if stage in stages and rng.random() < 0.35
    }
    if stage < 3 and any("hook" in name for name in twists):
        # With overlap, a hook that touches a bucket which has left races with its reduction, on stock too.
        config["zero_optimization"]["reduce_bucket_size"] = 100 * LAYER
    if any("hook" in name for name in twists):
        model["streams"] = 0  # the hooks don't wait for the other streams
    if not zero["stage3_max_reuse_distance"] or model["checkpointing"]:
        twists.pop("weight_read_before_backward", None)  # then stock keeps what its prefetch happens to reach
    return config, model, twists


class TestRandomJobs(DistributedTest):
    world_size = 3  # divides few of the sizes
    device = "cpu"

    @pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_JOBS", 16))))
    def test_no_race_and_the_reference_weights(self, seed):
        config, model, twists = draw(seed)
        print(config, model, twists)
        steps = 2 if config["gradient_accumulation_steps"] > 1 else 4
        with simulate(query=seed), coalescing() if seed % 2 else contextlib.nullcontext():
            run = train(config, model, steps, twisted(twists), expect_fix=True)
        try:
            expected = train(on_stock(config, overlap_comm=False), model, steps, twisted(twists))
        except AssertionError as error:
            if "'ds_numel': 0," not in str(error):
                raise
            # Stock ZeRO-3 can't always fetch an empty weight. ZeRO-2 partitions differently, with the same losses.
            expected = train(on_stock(config, overlap_comm=False, stage=2), model, steps)
            with simulate(query=seed):
                run = train(config, model, steps) if twists else run
            torch.testing.assert_close(run.losses, expected.losses)
        else:
            assert_same(run, expected)
