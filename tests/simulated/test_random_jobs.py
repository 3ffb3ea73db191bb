"""Seeded random jobs: no race, and the weights of stock with no overlap. RANDOM_JOBS sets how many."""

import os
import random

import pytest
import torch
from harness import DistributedTest
from harness.models import WIDTH
from harness.training import LAYER, assert_same, make_config, on_stock, train
from simulator import simulate


def draw(seed):
    rng = random.Random(seed)
    stage = rng.choice([1, 2, 3])
    hidden = [WIDTH] + [
        rng.choice([0, 1, 7, WIDTH, WIDTH, 3 * WIDTH + 1, 6 * WIDTH]) for _ in range(rng.randint(2, 5))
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
    return make_config(stage, zero, overlay, gradient_accumulation_steps=rng.randint(1, 3)), model


class TestRandomJobs(DistributedTest):
    world_size = 3  # divides few of the sizes
    device = "cpu"

    @pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_JOBS", 16))))
    def test_no_race_and_the_reference_weights(self, seed):
        config, model = draw(seed)
        print(config, model)
        steps = 2 if config["gradient_accumulation_steps"] > 1 else 4
        with simulate(query=seed):
            run = train(config, model, steps, expect_fix=True)
        try:
            expected = train(on_stock(config, overlap_comm=False), model, steps)
        except AssertionError as error:
            if "'ds_numel': 0," not in str(error):
                raise
            # Stock ZeRO-3 can't always fetch an empty weight. ZeRO-2 partitions differently, with the same losses.
            expected = train(on_stock(config, overlap_comm=False, stage=2), model, steps)
            torch.testing.assert_close(run.losses, expected.losses)
        else:
            assert_same(run, expected)
