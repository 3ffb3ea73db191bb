"""Seeded ZeRO-3 jobs whose ranks run modules at random: no race, and plain torch's weights.

RANDOM_JOBS sets how many.
"""

import contextlib
import functools
import os
import random

import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.faults import coalescing
from harness.models import WIDTH
from harness.training import LAYER, make_config
from harness.uneven import Routed, in_plain_torch, trained, whole_weights
from simulator import simulate
from torch.utils._python_dispatch import _disable_current_modes

MICRO_BATCHES = 12


def assert_all_ranks_have_the_same(model):
    """Or a script's GatheredParameters would gather different weights on each."""
    gathered = {name for name, param in model.named_parameters() if param.ds_status.name == "AVAILABLE"}
    with _disable_current_modes():
        torch.distributed.all_gather_object(of_ranks := [None] * dist.get_world_size(), gathered)
    assert all(other == gathered for other in of_ranks), [other ^ gathered for other in of_ranks]


def draw(seed):
    rng = random.Random(seed)
    hidden = [WIDTH, WIDTH, rng.choice([1, 7, WIDTH]), rng.choice([WIDTH, 3 * WIDTH + 1, 8 * WIDTH])]
    build = functools.partial(
        Routed,
        hidden,
        bias=rng.random() < 0.5,
        streams=rng.choice([0, 0, 2]),
        checkpointing=rng.choice([None, None, "reentrant", "non_reentrant"]),
        saves_view=rng.random() < 0.3,
        tied=rng.choice([[], [1]]),
        frozen=rng.choice([[], [2], [2, 3]]),
    )
    zero = {
        "reduce_bucket_size": rng.choice([1, WIDTH + 1, LAYER, 100 * LAYER]),
        "stage3_prefetch_bucket_size": rng.choice([0, LAYER, 4 * LAYER, 100 * LAYER]),
        "stage3_param_persistence_threshold": rng.choice([0, WIDTH, LAYER]),
        "stage3_max_reuse_distance": rng.choice([0, 3 * LAYER, 10**9]),
    }
    overlay = {"reduce_budget": rng.choice(["auto", 0])} | rng.choice([{}, {}, {"memory_budget": "100GB"}])
    config = make_config(3, zero, overlay, gradient_accumulation_steps=rng.randint(1, 3))
    chances = [rng.choice([0.1, 0.5, 0.9, 1]) for _ in range(6)]
    shuffles, agrees = rng.choice([0, 0, 0.2]), rng.choice([0, 0.5])

    def route(rank, micro_batch):
        shared = random.Random(f"{seed} {micro_batch}")
        coin = shared if shared.random() < agrees else random.Random(f"{seed} {micro_batch} {rank}")
        blocks = [index for index, chance in enumerate(chances) if coin.random() < chance]
        return coin.sample(blocks, len(blocks)) if coin.random() < shuffles else blocks

    extras = {name: rng.sample(range(MICRO_BATCHES), rng.choice([0, 4])) for name in ("evaluate", "hook", "read")}

    def micro_step(engine, batch):
        model, now = engine.module, engine.micro_steps
        if now in extras["evaluate"]:
            own, model.route = model.route, route(dist.get_rank(), 100 + now)
            with torch.no_grad():
                engine(batch), engine(batch)
            model.route = own
        hooked = now in extras["hook"] and not model.streams
        with model.blocks[0].down.weight.register_hook(lambda _: None) if hooked else contextlib.nullcontext():
            loss = engine(batch)
            assert_all_ranks_have_the_same(model)
            if now in extras["read"]:
                whole_weights(model)
            engine.backward(loss)
        assert_all_ranks_have_the_same(model)

    print(config, build.args, build.keywords, chances, shuffles, agrees, extras)
    return config, build, route, micro_step


class TestRandomRoutes(DistributedTest):
    world_size = 3
    device = "cpu"

    @pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_JOBS", 8))))
    def test_no_race_and_plain_torchs_weights(self, seed):
        config, build, route, micro_step = draw(seed)
        with simulate(query=seed), coalescing() if seed % 2 else contextlib.nullcontext():
            weights = trained(config, build, route, MICRO_BATCHES, micro_step)
        torch.testing.assert_close(weights, in_plain_torch(config, build, route, MICRO_BATCHES), rtol=1e-4, atol=1e-5)
