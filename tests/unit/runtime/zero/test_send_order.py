"""ZeRO-1/2 make the same calls on every rank, whichever gradients each has produced and in whatever order."""

import contextlib
import copy
import random
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.faults import race_prone, with_room
from harness.models import WIDTH, Stack
from harness.subject import mechanism
from harness.traffic import traffic
from harness.training import LAYER, assert_same, batches, engine_for, forward_backward, make_config, on_stock, train
from harness.uneven import in_plain_torch
from harness.variants import OFFLOAD
from torch.utils.checkpoint import checkpoint

BLOCKS = 5
EVERY_BLOCK = list(range(BLOCKS))


class Routed(Stack):
    """Runs the blocks that `route` lists."""

    route = EVERY_BLOCK

    def __init__(self):
        super().__init__((WIDTH, WIDTH, 7, 3 * WIDTH, WIDTH))

    def follow(self, route, _coin):
        self.route = route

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


def assert_as_plain_torch(config, route, micro_step=None):
    with race_prone(), with_room():
        run = train({**config, "gradient_clipping": 0}, Routed, 3, micro_step or following(route), expect_fix=True)
    expected = in_plain_torch(config, Routed, route, 3 * config["gradient_accumulation_steps"])
    torch.testing.assert_close(run.weights, expected, rtol=1e-4, atol=1e-6)


@contextlib.contextmanager
def calls_counted():
    """Yields a function that returns the elements reduced and the metadata all-reduces since its last call."""
    with traffic() as since_last_call:
        yield lambda: ((sent := since_last_call()).reduced, sent.metadata)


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

    def test_unplanned_gradients_that_no_other_rank_has_wait_on_the_host_until_backward_ends(self):
        with mock.patch.object(mechanism("zero12.scheduler"), "_UNPLANNED_BYTES", 0):
            assert_as_plain_torch(make_config(2), ROUTES["new_on_one_rank"])


class TestManyRanksThatDiffer(DistributedTest):
    world_size = 8

    @pytest.mark.parametrize("config", ["zero2", "zero1_unset"])
    def test_as_plain_torch(self, config):
        assert_as_plain_torch(CONFIGS[config], ROUTES["shuffled"])


class TestRanksThatAgree(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("unplanned_bytes", [0, 2**30], ids=["on_the_host", "on_the_device"])
    @pytest.mark.parametrize("config", ["zero2", "zero2_no_overlap", "zero2_offload", "zero1_unset"])
    def test_an_order_that_keeps_changing_gives_stocks_bits(self, config, unplanned_bytes):
        def route(_, micro_batch):
            return random.Random(micro_batch).sample(EVERY_BLOCK, BLOCKS)

        config = {**CONFIGS[config], "gradient_accumulation_steps": 3}
        with (
            race_prone(),
            with_room(),
            mock.patch.object(mechanism("zero12.scheduler"), "_UNPLANNED_BYTES", unplanned_bytes),
        ):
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
            assert backward([0, 1]) == (2 * block, 2)  # one for hooks, and the used-parameter map
            assert [backward([0, 1, 4]) for _ in range(2)] == [(3 * block, 2)] * 2
            assert [backward([0])[0] for _ in range(9)] == [3 * block] * 8 + [block]


class WithHead(Stack):
    """The script applies the head, so its gradient comes before the engine learns of the backward."""

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def through_the_head(engine, batch):
    loss = engine.module.head(engine(batch)).square().mean()
    engine.backward(loss)
    return loss


def two_orders(engine, batch):
    for backward in range(2):
        engine.module.route = random.Random(2 * engine.micro_steps + backward).sample(EVERY_BLOCK, BLOCKS)
        loss = forward_backward(engine, batch)
    return loss


def set_by_hand(engine, batch):
    loss, weight = engine(batch), engine.module.blocks[3].up.weight
    weight.grad = weight.detach().clone()
    engine.backward(loss)
    return loss


OFFLOADED = make_config(2, {"offload_optimizer": OFFLOAD, "overlap_comm": False, "reduce_bucket_size": LAYER + WIDTH})
ODD_GRADIENTS = {
    "before_the_engines_hook": (OFFLOADED, WithHead, through_the_head),
    "strays_in_two_last_backwards": (OFFLOADED, Routed, two_orders),
    "set_by_hand": (CONFIGS["zero2"], {"skipped": [3]}, set_by_hand),
}


class TestOddGradients(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("name", ODD_GRADIENTS)
    def test_stocks_bits(self, name):
        config, model, micro_step = ODD_GRADIENTS[name]
        with race_prone():
            run = train(config, model, 3, micro_step)
        assert_same(run, train(on_stock(config, overlap_comm=False), model, 3, micro_step))


class SharedBetweenCheckpoints(Stack):
    def forward(self, x):
        x = x.clone().requires_grad_()
        self.calls = getattr(self, "calls", 0) + 1
        for block in (*self.blocks, self.blocks[0]) if self.calls > 2 else self.blocks:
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


def drop_a_micro_batch(engine, batch):
    loss = through_the_head(engine, batch)
    if engine.micro_steps == 2:
        engine.zero_grad()
    return loss


def replace_from_a_node(engine, batch):
    if engine.micro_steps == 2:
        weight = engine.module.blocks[2].up.weight
        engine.node = weight.view_as(weight).grad_fn.next_functions[0][0]
        engine.node.register_hook(lambda *_: setattr(weight, "grad", weight.grad.clamp(-1e-3, 1e-3).add_(0)))
    return forward_backward(engine, batch)


class Communicates(Routed):
    """Its backward has a collective, and each rank reaches that after another number of gradients."""

    def forward(self, x):
        total = torch.ones(1, device=x.device)
        x = mechanism("common.backward_marks").mark(self.blocks[0](x), lambda: dist.all_reduce(total))
        return super().forward(x)


TRIALS = {
    "micro_batch_dropped": (WithHead, drop_a_micro_batch),
    "replaced_unseen": (None, replace_from_a_node),
    "collective_in_backward": (
        Communicates,
        following(lambda rank, micro_batch: [1, 2, 3, 4][: 4 - 3 * ((rank + micro_batch) % 2)]),
    ),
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
        with race_prone(), with_room():
            run = train(config, model, 3, micro_step)
        assert_same(run, train(on_stock(config), model, 3, micro_step))

    @pytest.mark.parametrize("room", [True, False])
    def test_the_second_step_sends_under_backward_if_there_is_room(self, room):
        def forward(x):
            x = mechanism("common.backward_marks").mark(x.clone().requires_grad_(), lambda: early.append(count()[0]))
            return Stack.forward(model, x)

        memory = mock.patch.object(mechanism("zero12.speculative"), "allocated_bytes")
        config, early, falling = (
            {**CONFIGS["zero1_unset"], "gradient_accumulation_steps": 1},
            [],
            iter(range(10**8, 0, -(10**5))),
        )
        with race_prone(), calls_counted() as count, memory as allocated, engine_for(config) as engine:
            allocated.side_effect = lambda: (next(falling), 10**8 * (1 + room))
            model, engine.module.forward = engine.module, forward
            for batch in batches(2):
                forward_backward(engine, batch)
                engine.step()
                count()
        assert list(map(bool, early)) == [False, room]

    def test_an_engine_that_shares_the_model_sends_nothing(self):
        config = {**CONFIGS["zero1_unset"], "gradient_accumulation_steps": 1}
        with (
            race_prone(),
            with_room(),
            engine_for(config) as first,
            engine_for(copy.deepcopy(config), lambda: first.module) as new,
        ):
            for engine in (first, first, new):
                with calls_counted() as count:
                    forward_backward(engine, batches(1)[0])
                    engine.step()
                    assert count()[0] == sum(param.numel() for param in first.module.parameters())
