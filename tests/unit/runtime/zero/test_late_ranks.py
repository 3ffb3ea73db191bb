"""However late a rank is, and wherever, a job has the result that it has with no delay. RANDOM_JOBS sets how many."""

import contextlib
import os
import random
import sys
import time
from unittest import mock

import deepspeed.comm as dist
import pytest
from harness import DistributedTest
from harness.subject import mechanism
from harness.training import LAYER, assert_same, make_config, on_any_rank, train
from harness.twists import TWISTS

SPEED_UP = 1000  # of the clock, so that a delay of 30 ms is one of half a minute to any timer
DELAY_SECONDS = 0.03
MICRO_BATCHES = 8


@contextlib.contextmanager
def delayed(coin):
    """Sleeps at random among the calls that this thread makes. Yields a function that may sleep too."""

    def maybe_sleep(chance):
        if coin is not None and coin.random() < chance:
            time.sleep(DELAY_SECONDS)

    real = time.monotonic
    sys.setprofile(coin and (lambda frame, event, _: event == "call" and maybe_sleep(3e-4)))
    try:
        with mock.patch.object(time, "monotonic", lambda: SPEED_UP * real()):
            yield lambda: maybe_sleep(0.5)
    finally:
        sys.setprofile(None)


def script(seed, stage, coin):
    """Each micro-batch has things that some ranks do, or all."""

    def micro_step(engine, batch):
        draw = random.Random(f"{seed} {engine.micro_steps}")
        hooks, reads, validates = (dist.get_rank() in draw.choice([[], [], [0], [1], [0, 1]]) for _ in range(3))
        read_block, seen = draw.choice([2, 3, 4]), []
        with delayed(coin) as maybe_late, contextlib.ExitStack() as stack:
            maybe_late()
            if hooks:
                stack.enter_context(TWISTS["module_hook_clips"][1](engine, batch, seen))
            loss = engine(batch)
            if stage == 3 and validates and not reads:
                loss = engine(2 * batch)
            maybe_late()
            if reads:
                loss = loss * (1 + engine.module.blocks[read_block].down.weight.detach().norm())
            maybe_late()
            engine.backward(loss)
            maybe_late()
            if draw.random() < 0.5:
                on_any_rank(True)
        return loss

    return micro_step


class TestLateRanks(DistributedTest):
    @pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_JOBS", 4))))
    @pytest.mark.parametrize("stage", [2, 3])
    def test_the_undelayed_result(self, stage, seed):
        zero = {"reduce_bucket_size": 10**5, "stage3_max_reuse_distance": 11 * LAYER}
        config, coin = make_config(stage, zero), random.Random(f"{seed} {dist.get_rank()}")
        with mock.patch.object(mechanism("zero3.deadlocks"), "_LOOK_SECONDS", 0.01):
            expected, run = (
                train(config, {"bias": False}, MICRO_BATCHES // 2, script(seed, stage, delays), expect_fix=True)
                for delays in (None, coin)
            )
        assert_same(run, expected)
