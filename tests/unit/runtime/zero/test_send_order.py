"""ZeRO-1/2 make the same calls on every rank, whichever gradients each has produced and in whatever order."""

import contextlib
import copy
import random
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from deepspeed.accelerator import get_accelerator
from harness import DistributedTest
from harness.faults import race_prone
from harness.models import WIDTH, Stack
from harness.subject import mechanism
from harness.training import LAYER, assert_same, batches, engine_for, forward_backward, make_config, on_stock, train
from harness.variants import OFFLOAD
from torch.utils.checkpoint import checkpoint

BLOCKS = 5
EVERY_BLOCK = list(range(BLOCKS))


class Routed(Stack):
    """Runs the blocks that `route` lists."""

    route = EVERY_BLOCK

    def __init__(self):
        super().__init__((WIDTH, WIDTH, 7, 3 * WIDTH, WIDTH))

    def forward(self, x):
        x = x.clone().requires_grad_()  # so that there is a backward even with no block
        for index in self.route:
            x = self.blocks[index](x)
        return x.float().square().mean()


def some_blocks(rank, micro_batch):
    coin = random.Random(100 * micro_batch + rank)
    return [index for index in EVERY_BLOCK if coin.random() < 0.6]


ROUTES = {
    "skipped_at_random": some_blocks,
    "shuffled": lambda rank, micro_batch: random.Random(100 * micro_batch + rank).sample(EVERY_BLOCK, 4),
    "new_on_one_rank": lambda rank, micro_batch: EVERY_BLOCK if rank == 1 and micro_batch >= 2 else [0, 1, 4],
    "none_on_one_rank": lambda rank, micro_batch: [] if rank == micro_batch % 3 else EVERY_BLOCK,
    "only_in_a_steps_first": lambda rank, micro_batch: [0, 2] if micro_batch % 2 else EVERY_BLOCK,
}
CONFIGS = {
    "zero2": make_config(2),
    "zero2_no_overlap": make_config(2, {"overlap_comm": False}),
    "zero2_offload": make_config(2, {"offload_optimizer": OFFLOAD}),
    "zero2_offload_no_accumulation": make_config(2, {"offload_optimizer": OFFLOAD}, gradient_accumulation_steps=1),
    "zero1": make_config(1),
    "zero1_unset": make_config(1, {"overlap_comm": None}),
}


def following(route, rank=None):
    def micro_step(engine, batch):
        engine.module.route = route(dist.get_rank() if rank is None else rank, engine.micro_steps)
        return forward_backward(engine, batch)

    return micro_step


def plain_torch(route, steps, accumulation):
    """On all ranks' batches. As under ZeRO, a weight that nobody used has a gradient of zeros."""
    torch.manual_seed(0)
    model, ranks = Routed().to(get_accelerator().current_device_name()), dist.get_world_size()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    data = [batches(steps * accumulation, rank=rank) for rank in range(ranks)]
    for step in range(steps):
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
        for micro_batch in range(step * accumulation, (step + 1) * accumulation):
            for rank in range(ranks):
                model.route = route(rank, micro_batch)
                (model(data[rank][micro_batch]) / ranks / accumulation).backward()
        optimizer.step()
    return torch.cat([param.detach().reshape(-1) for param in model.parameters()]).cpu()


def assert_as_plain_torch(config, route, micro_step=None):
    with race_prone():
        run = train({**config, "gradient_clipping": 0}, Routed, 3, micro_step or following(route), expect_fix=True)
    expected = plain_torch(route, 3, config["gradient_accumulation_steps"])
    torch.testing.assert_close(run.weights, expected, rtol=1e-4, atol=1e-6)


@contextlib.contextmanager
def calls_counted():
    """Yields a function that returns the elements reduced and the censuses taken since its last call."""
    wire = mechanism("reduce_ring.wire").Wire
    with (
        mock.patch.object(wire, "reduce", autospec=True, side_effect=wire.reduce) as reduce,
        mock.patch.object(wire, "poll", autospec=True, side_effect=wire.poll) as poll,
    ):

        def count():
            counts = sum(call.args[1].nbytes // 4 for call in reduce.mock_calls), poll.call_count
            reduce.reset_mock()
            poll.reset_mock()
            return counts

        yield count


class TestRanksThatDiffer(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("route", ROUTES)
    @pytest.mark.parametrize("config", CONFIGS)
    def test_as_plain_torch(self, config, route):
        assert_as_plain_torch(CONFIGS[config], ROUTES[route])

    @pytest.mark.parametrize("stage", [1, 2])
    def test_with_hooks(self, stage):
        def micro_step(engine, batch):
            with engine.module.blocks[0].up.weight.register_hook(lambda _: None):
                return following(some_blocks)(engine, batch)

        assert_as_plain_torch(make_config(stage), some_blocks, micro_step)

    def test_strays_that_no_other_rank_has_are_held_until_the_census(self):
        with (
            mock.patch.object(mechanism("reduce_ring.sender"), "_STRAY_BYTES", 0),
            mock.patch.object(mechanism("common.consensus"), "MUSTER_SECONDS", 0.2),
        ):
            assert_as_plain_torch(make_config(2), ROUTES["new_on_one_rank"])


class TestManyRanksThatDiffer(DistributedTest):
    @pytest.mark.parametrize("config", ["zero2", "zero1_unset"])
    def test_as_plain_torch(self, config):
        assert_as_plain_torch(CONFIGS[config], ROUTES["shuffled"])


class TestRanksThatAgree(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("stray_bytes", [0, 2**30], ids=["mustered", "held"])
    @pytest.mark.parametrize("config", ["zero2", "zero2_no_overlap", "zero2_offload", "zero1_unset"])
    def test_an_order_that_keeps_changing_gives_stocks_bits(self, config, stray_bytes):
        def route(_, micro_batch):
            return random.Random(micro_batch).sample(EVERY_BLOCK, BLOCKS)

        config = {**CONFIGS[config], "gradient_accumulation_steps": 3}
        with race_prone(), mock.patch.object(mechanism("reduce_ring.sender"), "_STRAY_BYTES", stray_bytes):
            run = train(config, Routed, 2, following(route))
        assert_same(run, train(on_stock(config, overlap_comm=False), Routed, 2, following(route)))

    def test_the_plan_learns_new_weights_and_forgets_idle_ones(self):
        def backward(route):
            engine.module.route = route
            forward_backward(engine, batches(1)[0])
            engine.step()
            return count()

        config = make_config(2, gradient_accumulation_steps=1)
        with calls_counted() as count, engine_for(config, Routed) as engine:
            block = 2 * LAYER + 2 * WIDTH
            assert backward([0, 1])[0] == 2 * block
            assert backward([0, 1]) == (2 * block, 1)
            assert [backward([0, 1, 4]) for _ in range(2)] == [(3 * block, 1)] * 2
            assert [backward([0])[0] for _ in range(9)] == [3 * block] * 8 + [block]


class SharedBetweenCheckpoints(Stack):
    def forward(self, x):
        x = x.clone().requires_grad_()
        for block in (*self.blocks, self.blocks[0]):
            x = checkpoint(block, x, use_reentrant=True)
        return x.square().mean()


def fail_and_retry(drop, only_on_rank=None):
    def fail(*_):
        raise torch.OutOfMemoryError

    def micro_step(engine, batch):
        if engine.micro_steps == 3 and only_on_rank in (None, dist.get_rank()):
            block = engine.module.blocks[1]
            failing = mechanism("common.backward_marks").mark  # unlike a hook, nothing sees it coming
            with mock.patch.object(block, "forward", lambda x: failing(type(block).forward(block, x), fail)):
                loss = engine(batch)
            with contextlib.suppress(torch.OutOfMemoryError):
                engine.backward(loss)
            if drop:
                engine.zero_grad()
        return forward_backward(engine, batch)

    return micro_step


def edit_before_reducing(engine, batch):
    engine.enable_backward_allreduce = False
    loss = forward_backward(engine, batch)
    engine.module.blocks[2].up.weight.grad.data.mul_(0.5)
    engine.allreduce_gradients()
    return loss


TRIALS = {
    "gradient_comes_twice": (SharedBetweenCheckpoints, forward_backward),
    "retried": (None, fail_and_retry(drop=False)),
    "dropped_and_retried": (None, fail_and_retry(drop=True)),
    "dropped_and_retried_on_one_rank": (None, fail_and_retry(drop=True, only_on_rank=1)),
    "edited_before_reducing": (None, edit_before_reducing),
}


class TestZero1WithOverlapUnset(DistributedTest):
    """Stock reads these gradients only after backward, so whatever happens to them until then must count."""

    world_size = 2

    @pytest.mark.parametrize("name", TRIALS)
    def test_stocks_bits(self, name):
        model, micro_step = TRIALS[name]
        config = CONFIGS["zero1_unset"]
        with race_prone():
            run = train(config, model, 3, micro_step)
        assert_same(run, train(on_stock(config), model, 3, micro_step))

    def test_an_engine_that_shares_the_model_sends_nothing(self):
        config = {**CONFIGS["zero1_unset"], "gradient_accumulation_steps": 1}
        with race_prone(), engine_for(config) as first, engine_for(copy.deepcopy(config), lambda: first.module) as new:
            for engine in (first, new):
                with calls_counted() as count:
                    forward_backward(engine, batches(1)[0])
                    engine.step()
                    assert count()[0] == sum(param.numel() for param in first.module.parameters())
