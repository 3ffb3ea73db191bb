"""An error in the middle of backward leaves no fence that hangs or corrupts a later step."""

import contextlib
from unittest import mock

import deepspeed.comm
import pytest
import torch
from harness import DistributedTest
from harness.training import assert_same, forward_backward, make_config, on_stock, train
from simulator import RaceError, simulate


def fail(*_, **__):
    raise torch.OutOfMemoryError


@contextlib.contextmanager
def failing_midway(engine):
    def plant(module, args, output):
        output.register_hook(fail)

    with engine.module.blocks[2].register_forward_hook(plant), pytest.raises(torch.OutOfMemoryError):
        yield


def fail_then_finish_by_hand(engine, batch):
    """Stock's way on: close the failed backward, whose gradients so far then count."""
    if engine.micro_steps in (1, 2):
        with failing_midway(engine):
            forward_backward(engine, batch)
        if engine.zero_optimization_stage() > 1 or engine.is_gradient_accumulation_boundary():
            engine.optimizer.overlapping_partition_gradients_reduce_epilogue()
    return forward_backward(engine, batch)


class TestFaults(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("stage", [1, 2, 3])
    def test_later_steps_match_stock(self, stage):
        # Stock ZeRO-1 wouldn't reduce what earlier micro-batches gave to the weights that this one didn't reach.
        config = make_config(stage, gradient_accumulation_steps=min(stage, 2))
        expected = train(on_stock(config), steps=3, micro_step=fail_then_finish_by_hand)
        with simulate():
            run = train(config, steps=3, micro_step=fail_then_finish_by_hand, expect_fix=True)
        assert_same(run, expected)

    @pytest.mark.parametrize("where", ["node", "collective"])
    def test_going_on_regardless_is_refused_as_on_stock(self, where):
        def micro_step(engine, batch):
            if not engine.micro_steps:
                return forward_backward(engine, batch)
            if where == "node":
                with failing_midway(engine):
                    forward_backward(engine, batch)
            else:
                with (
                    mock.patch.object(deepspeed.comm, "all_reduce", all_reduce),
                    pytest.raises(torch.OutOfMemoryError),
                ):
                    forward_backward(engine, batch)
            return forward_backward(engine, batch)

        def all_reduce(tensor, real=deepspeed.comm.all_reduce, **options):
            """Spares the small poll that comes before any gradient is taken."""
            return fail() if tensor.numel() > 2 else real(tensor, **options)

        for config in (on_stock(make_config(2)), make_config(2)):
            # The refused backward may race, on stock too, but its gradients are never used.
            with (
                contextlib.suppress(RaceError),
                simulate(),
                pytest.raises((AssertionError, RuntimeError), match="already been reduced|exceeds"),
            ):
                train(config, micro_step=micro_step)

    def test_no_sync_at_a_boundary_of_an_overlapped_zero1_names_its_cure(self):
        """Stock refuses it too."""

        def micro_step(engine, batch):
            with engine.no_sync():
                forward_backward(engine, batch)
            return forward_backward(engine, batch)

        with pytest.raises(AssertionError, match="remove overlap_comm"):
            train(make_config(1, gradient_accumulation_steps=1), micro_step=micro_step)

    def test_a_bucket_that_was_lost_is_not_passed_over(self):
        def micro_step(engine, batch):
            with mock.patch.object(deepspeed.comm, "reduce", fail), pytest.raises(torch.OutOfMemoryError):
                forward_backward(engine, batch)
            engine.optimizer.overlapping_partition_gradients_reduce_epilogue()

        with pytest.raises(RuntimeError, match="lost gradients"):
            train(make_config(2), micro_step=micro_step)
