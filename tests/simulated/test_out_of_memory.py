"""A ZeRO-3 rank that runs out of memory while it sends still makes every collective that the others make."""

import contextlib
import itertools
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.models import WIDTH
from harness.subject import mechanism
from harness.training import LAYER, assert_same, forward_backward, make_config, on_any_rank, train
from simulator import simulate

MODEL = {"hidden": (7, 3 * WIDTH + 1)}  # the small gradients are left for the end of backward


@contextlib.contextmanager
def running_out(number, ranks, failures):
    """At the allocation with this `number`, among those before a collective and those after one."""
    gather, gradients = mechanism("zero3.all_gather"), mechanism("zero3.reduce_scatter")
    count = itertools.count()

    def failing(function):
        def call(*args):
            if next(count) == number and dist.get_rank() in ranks:
                failures.append(function.__name__)
                raise torch.OutOfMemoryError
            return function(*args)

        return call

    places = [(gather.AllGatherer, "_allocate"), (gather, "_all_gather")]
    places += [(gradients, "_reduce_scatter"), (gradients, "_accumulate")]
    with contextlib.ExitStack() as stack:
        for owner, name in places:
            stack.enter_context(mock.patch.object(owner, name, failing(getattr(owner, name))))
        with contextlib.suppress(torch.OutOfMemoryError):
            yield


def attempt(engine, batch, backward, trouble):
    """A pass that adds nothing to the gradients, whether or not it gets to its end."""
    if backward:
        loss = engine(batch) * 0
    with trouble:
        engine.backward(loss) if backward else engine(batch)


class TestOutOfMemory(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("ranks", [[1], [0, 1]], ids=["one_rank", "all"])
    @pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
    @pytest.mark.parametrize("step", [0, 3], ids=["first_pass", "planned"])
    def test_training_goes_on_to_the_same_weights(self, step, backward, ranks):
        zero = {"stage3_prefetch_bucket_size": 4 * LAYER, "stage3_max_reuse_distance": 0}
        config = make_config(3, zero, gradient_accumulation_steps=1)
        expected, failures = train(config, MODEL, step + 1), []

        def micro_step(engine, batch):
            if engine.global_steps == step:
                attempt(engine, batch, backward, running_out(number, ranks, failures))
            return forward_backward(engine, batch)

        for number in itertools.count():
            with simulate():
                run = train(config, MODEL, step + 1, micro_step, expect_fix=True)
            assert_same(run, expected)
            if not on_any_rank(len(failures) > number):
                break
        assert len(set(failures)) == (4 if backward else 2) * (dist.get_rank() in ranks)

    def test_a_gather_that_has_left_is_unpacked_with_no_memory(self):
        """On CUDA this kernel allocates a table. An error there would have the rank send its gather again."""
        config = make_config(3, {"stage3_prefetch_bucket_size": 4 * LAYER})
        expected = train(config, MODEL)
        with simulate(), mock.patch.object(torch, "split_with_sizes_copy", side_effect=torch.OutOfMemoryError) as full:
            run = train(config, MODEL, expect_fix=True)
        assert full.called
        assert_same(run, expected)
