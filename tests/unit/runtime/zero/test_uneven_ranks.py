"""ZeRO-3 makes the same calls on every rank, whichever modules each runs, and trains as plain torch on all batches."""

import functools
from unittest import mock

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from deepspeed.utils import set_z3_leaf_modules
from harness import DistributedTest
from harness.faults import coalescing, race_prone
from harness.models import WIDTH, Block
from harness.subject import mechanism
from harness.traffic import traffic
from harness.training import (
    LAYER,
    SMALL_MODEL,
    assert_same,
    batches,
    engine_for,
    forward_backward,
    make_config,
    on_stock,
    train,
)
from harness.uneven import (
    EVERY_BLOCK,
    Mixture,
    Routed,
    coin_of,
    in_plain_torch,
    plain_step,
    some_blocks,
    trained,
    whole_weights,
)
from harness.variants import OFFLOAD

ROUTES = {
    "skipped_at_random": some_blocks,
    "shuffled": lambda rank, micro_batch: coin_of(rank, micro_batch).sample(EVERY_BLOCK, 4),
    "repeated": lambda rank, micro_batch: [0, *[1] * coin_of(rank, micro_batch).randrange(4), 2],
    "new_on_one_rank": lambda rank, micro_batch: EVERY_BLOCK if rank == 1 and micro_batch >= 5 else [0, 1, 3],
    "none_on_one_rank": lambda rank, micro_batch: [] if rank == micro_batch % 3 else EVERY_BLOCK,
}
GROUPED = {"stage3_prefetch_bucket_size": 4 * LAYER}
CONFIG = make_config(3, GROUPED)
CONFIGS = {
    "no_prefetch": make_config(3, {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}),
    "no_overlap": make_config(3, {"overlap_comm": False}),
    "all_persistent": make_config(3, {"stage3_param_persistence_threshold": 10 * LAYER}),
    "offload": make_config(3, {"offload_optimizer": OFFLOAD, "offload_param": OFFLOAD}),
    "small_model": make_config(3, SMALL_MODEL),
    "memory_budget": make_config(3, GROUPED, {"memory_budget": "100GB"}),
}


def assert_as_plain_torch(config=CONFIG, build=Routed, route=some_blocks, micro_step=plain_step, micro_batches=8):
    with race_prone(), coalescing():
        weights = trained(config, build, route, micro_batches, micro_step)
    torch.testing.assert_close(weights, in_plain_torch(config, build, route, micro_batches), rtol=1e-4, atol=1e-6)


def with_a_hook(engine, batch):
    with engine.module.blocks[0].up.weight.register_hook(lambda _: None):
        plain_step(engine, batch)


def after_an_evaluation(engine, batch):
    route, engine.module.route = engine.module.route, some_blocks(dist.get_rank(), 50 + engine.micro_steps)
    with torch.no_grad():
        engine(batch), engine(batch)
    whole_weights(engine.module)
    engine.module.route = route
    plain_step(engine, batch)


def reading_every_weight(engine, batch):
    """DeepSpeed gathers only what this rank lacks."""
    loss = engine(batch)
    whole_weights(engine.module)
    engine.backward(loss)
    whole_weights(engine.module)


def with_a_part_called_on_one_rank(engine, batch):
    if dist.get_rank() == engine.micro_steps % 2:
        with torch.no_grad():
            engine.module.blocks[2](batch)
    plain_step(engine, batch)


def with_a_gradient_of_the_input(engine, batch):
    batch = batch.clone().requires_grad_()
    torch.autograd.grad(engine.module(batch), batch)
    dist.barrier()
    plain_step(engine, batch)


SCRIPTS = {
    step.__name__: step
    for step in (
        *(with_a_hook, after_an_evaluation, reading_every_weight),
        *(with_a_part_called_on_one_rank, with_a_gradient_of_the_input),
    )
} | {"loss_backward": lambda engine, batch: engine(batch).backward()}


def with_block(index, make):
    def build():
        model = Routed()
        model.blocks[index] = make(model)
        return model

    return build


class ReturnsItsBias(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight, self.bias


class AddsTheBias(torch.nn.Module):
    def __init__(self, _):
        super().__init__()
        self.inner = ReturnsItsBias(WIDTH, WIDTH)

    def forward(self, x):
        return torch.tanh(sum(self.inner(x)))


class SecondBorrower(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.lenders = [model.blocks[4].lender]

    def forward(self, x):
        return x + torch.tanh(x @ self.lenders[0].weight)


def reading_an_early_weight(engine, batch):
    loss = engine(batch)
    if engine.micro_steps < 6:
        engine.module.blocks[0].up.weight.sum()
    else:
        whole_weights(engine.module)
    engine.backward(loss)


def with_a_part_called_before_backward(engine, batch):
    loss = engine(batch)
    if dist.get_rank():
        with torch.no_grad():
            engine.module.blocks[3].down(batch.repeat(1, 3))
    if engine.micro_steps > 2:  # from then on the part is gathered, so the other rank needn't come
        whole_weights(engine.module)
    engine.backward(loss)


# Each has a model, the routes of rank 1 before and from the seventh micro-batch, that of rank 0, and a script.
CORNERS = {
    "returned_weight": (with_block(1, AddsTheBias), [0, 1, 2], [0, 1, 2], [0, 2], reading_every_weight),
    "borrowed_while_kept_for_others": (with_block(3, SecondBorrower), [1, 0], [1, 3, 0], [4, 1, 4, 0], plain_step),
    "kept_as_stock": (Routed, [0, 1], [2, 0, 1], [0, 1], reading_an_early_weight),
    "part_called_before_backward": (Routed, [0, 3], [0, 3], [0, 3], with_a_part_called_before_backward),
}


def sizes(sent):
    """The elements gathered and reduced, and the metadata all-reduces at the boundaries of phases or for requests."""
    return sent.gathered, sent.reduced, sent.waited_for_later


class TestRanksThatRunOtherModules(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("route", ROUTES)
    def test_routes(self, route):
        assert_as_plain_torch(route=ROUTES[route])

    @pytest.mark.parametrize("config", CONFIGS)
    def test_configs(self, config):
        assert_as_plain_torch(CONFIGS[config])

    @pytest.mark.parametrize("checkpointing", ["reentrant", "non_reentrant"])
    def test_checkpointing_with_tied_and_frozen_weights(self, checkpointing):
        assert_as_plain_torch(build=functools.partial(Routed, checkpointing=checkpointing, tied=[1], frozen=[2]))

    @pytest.mark.parametrize("script", SCRIPTS)
    def test_scripts(self, script):
        assert_as_plain_torch(micro_step=SCRIPTS[script])

    @pytest.mark.parametrize("corner", CORNERS)
    def test_corners(self, corner):
        build, early, late, other, micro_step = CORNERS[corner]
        route = lambda rank, micro_batch: (early if micro_batch < 6 else late) if rank else other  # noqa: E731
        assert_as_plain_torch(CONFIG, build, route, micro_step)

    @pytest.mark.parametrize("config", [CONFIG, CONFIGS["offload"]], ids=["device", "offload"])
    def test_a_weight_that_leaves_the_plan_gets_no_old_gradient(self, config):
        def route(rank, micro_batch):
            return [0, 1] if rank and micro_batch in (0, 5) else [0]

        assert_as_plain_torch(config, route=route)

    def test_a_new_module_is_served_on_demand_once_and_an_idle_one_retires(self):
        def step(route):
            engine.module.route = route if dist.get_rank() else [0, 2]
            plain_step(engine, batches(1)[0])
            engine.step()
            return sizes(sent())

        config = {**CONFIGS["no_prefetch"], "gradient_accumulation_steps": 1}
        with engine_for(config, Routed) as engine, traffic() as sent:
            block = 2 * LAYER + 2 * WIDTH
            *_, (gathered, reduced, exchanges) = [step([0, 2]) for _ in range(2)]
            assert exchanges == 5  # as each of two phases opens and closes, and at the optimizer's step
            assert step([0, 1, 2])[2] > 5
            with_the_block = [step([0, 1, 2]), *(step([0, 2]) for _ in range(7))]
            assert with_the_block == [(gathered + 2 * block, reduced + block, 5)] * 8
            *_, last = [step([0, 2]) for _ in range(9)]
            assert last == (gathered, reduced, 5)

    def test_ranks_that_take_one_branch_in_turn_send_only_that_and_then_settle(self):
        def step(block):
            engine.module.route = [block]
            plain_step(engine, batches(1)[0])
            engine.step()
            return sizes(sent())

        config = make_config(3, {"stage3_prefetch_bucket_size": 0}, gradient_accumulation_steps=1)
        with engine_for(config, lambda: Routed((WIDTH,) * 4)) as engine, traffic() as sent:
            first, *_, last = [step(number % 4) for number in range(14)]
            assert last[:2] == first[:2]
            *_, (gathered, reduced, exchanges) = [step(0) for _ in range(6)]
            assert gathered <= first[0] and (reduced, exchanges) == (first[1], 5)

    def test_a_part_whose_weights_are_gathered_runs_on_one_rank_alone(self):
        with engine_for(CONFIG, Routed) as engine, traffic() as sent:
            part = engine.module.blocks[2]
            engine.module.route = [0, 1]
            for batch in batches(4):
                plain_step(engine, part(batch))
                engine.step()
            with deepspeed.zero.GatheredParameters(list(part.parameters())):
                sent()
                if dist.get_rank():
                    torch.autograd.grad(part(batch.requires_grad_()).sum(), batch)
                assert sizes(sent()) == (0, 0, 0)

    def test_ranks_find_the_same_groups_in_modules_that_one_has_run(self):
        """A group's weights are there from the start of its call, and not only from that of their own module."""
        with engine_for(CONFIG, Routed) as engine:
            engine.module.route, found = [0, 1] if dist.get_rank() else [0], []
            for batch in batches(2):
                plain_step(engine, batch)
            engine.module.route = [0, 1]
            for block in engine.module.blocks[:2]:
                block.register_forward_pre_hook(lambda own, _: found.append({p.numel() for p in own.parameters()}))
            plain_step(engine, batch)
            assert found == [{LAYER, WIDTH}] * 2


class TestManyRanksThatRunOtherModules(DistributedTest):
    world_size = 4
    device = "cpu"  # they make thousands of collectives, which takes minutes on a shared card

    @pytest.mark.parametrize("route", ["skipped_at_random", "shuffled"])
    def test_routes(self, route):
        assert_as_plain_torch(route=ROUTES[route])

    def test_hpz(self):
        assert_as_plain_torch(make_config(3, {**GROUPED, "zero_hpz_partition_size": 2}))

    def test_each_ranks_value_is_shared_once(self):
        ranks, rank = mechanism("common.rank_sync").RankSync(None), dist.get_rank()
        assert ranks.share([None, [1, 2], "3", [1, 2]][rank]) == ([[1, 2], "3"], False)
        assert ranks.share([1]) == ([[1]], True)


class TestEightRanksThatRunOtherModules(DistributedTest):
    world_size = 8

    def test_two_steps(self):
        assert_as_plain_torch(micro_batches=4)


class Optional(torch.nn.Module):
    """The ways in which scripts keep stock DeepSpeed's ranks in step when one has no use for a module."""

    def __init__(self, workaround):
        super().__init__()
        self.stem, self.tower, self.mixture = Block(WIDTH, True), Block(WIDTH, True), Mixture()
        self.unused, self.workaround, self.calls = torch.nn.Linear(WIDTH, 2), workaround, 0
        if workaround == "leaf_module":
            set_z3_leaf_modules(self, [Mixture])

    def forward(self, x):
        self.calls += 1
        x, is_needed = self.stem(x), (self.calls + dist.get_rank()) % 2
        if self.workaround == "dummy_input":
            x = x + is_needed * self.tower(x if is_needed else torch.zeros_like(x) + 0 * x)
        elif self.workaround == "leaf_module":
            self.mixture.chosen = [is_needed, 2]
            x = self.mixture(x)
        else:
            x = x + 0 * (self.unused.weight.sum() + self.unused.bias.sum())
        return x.square().mean()


class TestWorkarounds(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("workaround", ["dummy_input", "zero_times_the_weights", "leaf_module"])
    def test_stocks_bits(self, workaround, stage):
        if (workaround, stage) == ("leaf_module", 2):
            pytest.skip("only ZeRO-3 has them")
        config, build = make_config(stage, GROUPED), functools.partial(Optional, workaround)
        with race_prone():
            run = train(config, build, 3, expect_fix=True)
        assert_same(run, train(on_stock(config, overlap_comm=False), build, 3))


class TestRanksThatMakeOtherPasses(DistributedTest):
    world_size = 2

    def test_every_rank_is_told_of_a_further_backward_before_a_weight_is_updated(self):
        with engine_for(make_config(3, gradient_accumulation_steps=1)) as engine:
            for batch in batches(2):
                forward_backward(engine, batch)
                engine.step()
            before = whole_weights(engine.module)
            places = "rank 0: in the optimizer's step\n  rank 1: in a backward"
            with pytest.raises(RuntimeError, match=f"numbers of passes.\n  {places}\n"):
                if dist.get_rank():
                    forward_backward(engine, batch)
                forward_backward(engine, batch)
                engine.step()
            engine.empty_partition_cache()
            assert torch.equal(whole_weights(engine.module), before)

    def test_ranks_that_have_sent_different_gradients_stop_before_they_update(self):
        pending = mechanism("zero3.pending").PendingCollectives
        add = pending.add_reduction
        with engine_for(make_config(3, gradient_accumulation_steps=1), {"bias": False}) as engine:

            def reduce_another(queue, bucket):
                other = [engine.module.blocks[0].up.weight.ds_id] * len(bucket.ids)
                add(queue, bucket._replace(ids=other) if dist.get_rank() else bucket)

            with (
                mock.patch.object(pending, "add_reduction", reduce_another),
                pytest.raises(RuntimeError, match="gathered or reduced different weights together"),
            ):
                forward_backward(engine, batches(1)[0])
