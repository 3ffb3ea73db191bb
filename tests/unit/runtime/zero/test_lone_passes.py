"""ZeRO-3 serves the forwards that only some ranks make, or says that it can't."""

import contextlib

import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.faults import race_prone
from harness.lifetimes import step
from harness.parity import as_on_stock
from harness.subject import mechanism
from harness.training import (
    SMALL_MODEL,
    assert_same,
    batches,
    engine_for,
    forward_backward,
    make_config,
    on_any_rank,
    on_stock,
    train,
)

SIZES = {"small": SMALL_MODEL, "past_the_reuse_distance": {}}


def zero3(size):
    return make_config(3, SIZES[size], gradient_accumulation_steps=1)


def out_of_memory(*_):
    raise torch.OutOfMemoryError


class TestLonePasses(DistributedTest):
    @pytest.mark.parametrize("after", [1, 3])
    @pytest.mark.parametrize("training", [True, False], ids=["train_mode", "eval_mode"])
    def test_validation_of_uneven_length_with_gradients(self, training, after):
        def micro_step(engine, batch):
            engine.train(training)
            scores = [engine(batch).item() for _ in range((2 + dist.get_rank()) * (engine.micro_steps == after))]
            on_any_rank(True)
            engine.train()
            return forward_backward(engine, batch) + sum(scores)

        as_on_stock(zero3("small"), None, micro_step, 5)

    @pytest.mark.parametrize("block", [1, 5])
    @pytest.mark.parametrize("when", [0, 1, 3])
    @pytest.mark.parametrize("size", SIZES)
    def test_one_rank_retries_after_running_out_of_memory(self, size, when, block):
        def micro_step(engine, batch):
            if (engine.micro_steps, dist.get_rank()) == (when, 1):
                hook = engine.module.blocks[block].register_forward_hook(out_of_memory)
                with hook, contextlib.suppress(torch.OutOfMemoryError):
                    engine(batch)
            return forward_backward(engine, batch)

        with race_prone():
            run = train(zero3(size), None, 5, micro_step, expect_fix=True)
        assert_same(run, train(on_stock(zero3(size), overlap_comm=False), None, 5))

    @pytest.mark.parametrize("gradients", [True, False])
    def test_one_rank_validates_a_large_model_while_the_other_trains_on(self, gradients):
        def micro_step(engine, batch):
            with torch.set_grad_enabled(gradients):
                scores.extend(engine(batch) for _ in range(3 * ((engine.micro_steps, dist.get_rank()) == (3, 0))))
            return forward_backward(engine, batch)

        config, scores = zero3("past_the_reuse_distance"), []
        with race_prone():
            run = train(config, None, 6, micro_step, expect_fix=True)
        assert_same(run, train(on_stock(config, overlap_comm=False), None, 6))
        assert all(score == run.losses[3] for score in scores)


class TestDeadlock(DistributedTest):
    device = "cpu"

    def test_a_forward_of_a_large_model_while_the_other_rank_waits_at_a_barrier(self):
        with engine_for(zero3("past_the_reuse_distance")) as engine:
            step(engine, 3)
            scripts_own = torch.distributed.new_group()
            if dist.get_rank():
                with pytest.raises(
                    RuntimeError, match="needs them all in a forward, and rank 0 has ended, or gone on"
                ):
                    engine(batches(1)[0])
            torch.distributed.barrier(scripts_own)
            if not dist.get_rank():  # or the other rank's all-reduce would be paired with the next test's
                fields = len(mechanism("zero3.metadata").Status())
                numbers = torch.zeros(2 * fields, dtype=torch.int64, device=engine.device)
                dist.all_reduce(numbers, dist.ReduceOp.MAX, engine.module.blocks[0].up.weight.ds_process_group)
