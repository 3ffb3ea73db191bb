"""Quick jobs whose ranks each differ in one thing. The mutation check shows that every agreement is needed by one."""

from unittest import mock

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.models import WIDTH
from harness.subject import mechanism
from harness.traffic import traffic
from harness.training import LAYER, SMALL_MODEL, batches, engine_for, make_config
from harness.uneven import Routed, in_plain_torch, plain_step, some_blocks, trained, whole_weights

CUT = "cut"


def zero3(overlay=None, **zero):
    return make_config(3, {"stage3_prefetch_bucket_size": LAYER, **zero}, overlay, gradient_accumulation_steps=1)


def by_rank(*routes):
    return lambda rank, micro_batch: routes[rank]


class Detaching(Routed):
    """No gradient passes a `CUT` in the route."""

    def forward(self, x):
        x = x.clone().requires_grad_()
        for index in self.route:
            x = x.detach() if index == CUT else self.blocks[index](x)
        return x.square().mean()


def as_plain_torch(config, route, micro_step=plain_step, micro_batches=6):
    weights = trained(config, Detaching, route, micro_batches, micro_step)
    torch.testing.assert_close(weights, in_plain_torch(config, Detaching, route, micro_batches), rtol=1e-4, atol=1e-6)


def from_the_fourth(change):
    """By then there is a plan."""
    return lambda engine, batch: (change if engine.micro_steps >= 3 else plain_step)(engine, batch)


def freezes_an_unused_block_on_one_rank(engine, batch):
    engine.module.blocks[3].requires_grad_(dist.get_rank() == 0)
    plain_step(engine, batch)


def evaluates_on_one_rank(engine, batch):
    with torch.set_grad_enabled(dist.get_rank() == 0):
        engine(batch)
    plain_step(engine, batch)


def has_a_hook_on_one_rank(engine, batch):
    if dist.get_rank():
        engine.module.blocks[0].up.weight.register_hook(lambda _: None)
    plain_step(engine, batch)


def calls_a_part_on_one_rank(engine, batch):
    if dist.get_rank():
        with torch.no_grad():
            engine.module.blocks[2](batch)
    plain_step(engine, batch)


def takes_an_inputs_gradient_on_one_rank(engine, batch):
    loss = 0 * engine.module(batch.clone().requires_grad_())
    if dist.get_rank():
        torch.autograd.grad(loss, engine.module.blocks[0].up.bias)
    else:
        engine.backward(loss)
    plain_step(engine, batch)


def repeats_a_forward_on_one_rank(engine, batch):
    loss = engine(batch)
    if dist.get_rank():
        engine(batch)
    engine.backward(loss)


def reads_every_weight(engine, batch):
    """DeepSpeed gathers only what this rank lacks."""
    loss = engine(batch)
    whole_weights(engine.module)
    engine.backward(loss)


def loses_a_weight_on_one_rank(engine, batch):
    loss = engine(batch)
    if dist.get_rank():
        engine.module.blocks[3].down.weight.partition()
    engine.backward(loss)


def loses_a_persistent_weight_on_one_rank(engine, batch):
    if dist.get_rank():
        engine.module.blocks[1].up.bias.partition()
    plain_step(engine, batch)


def has_a_forward_between_two_backwards_on_one_rank(engine, batch):
    """The two backwards have different plans, and that forward makes no collective."""
    loss = engine(batch)
    engine.module.route = [3]
    engine.backward(0 * engine(batch))
    if dist.get_rank() and engine.micro_steps >= 3:
        engine(batch)
    engine.backward(loss)


SAME = by_rank([0, 1, 2, 3], [0, 1, 2, 3])
JOBS = {
    "other_modules": (zero3(), some_blocks),
    "other_modules_at_stage_2": (make_config(2), some_blocks),
    "a_module_that_one_rank_never_runs": (zero3(), by_rank([0, 2], [0, 1, 2]), plain_step, 12),
    "a_shorter_backward": (zero3(), by_rank([0, 1, 3, 2], [0, 1, 3, CUT, 2])),
    "an_input_without_a_gradient": (zero3(stage3_prefetch_bucket_size=4 * LAYER), by_rank([0], [CUT, 0])),
    "other_frozen_weights": (
        zero3(),
        by_rank([0, 1, 2], [0, 2]),
        from_the_fourth(freezes_an_unused_block_on_one_rank),
    ),
    "an_evaluation": (zero3(), by_rank(*[[0, 1, 0]] * 2), evaluates_on_one_rank),
    "a_hook": (zero3(), SAME, from_the_fourth(has_a_hook_on_one_rank)),
    "a_hook_at_stage_2": (make_config(2), SAME, from_the_fourth(has_a_hook_on_one_rank)),
    "a_part": (zero3(), SAME, calls_a_part_on_one_rank),
    "a_backward_that_accumulates_nothing": (zero3(), SAME, takes_an_inputs_gradient_on_one_rank),
    "a_further_forward": (zero3(**SMALL_MODEL), SAME, from_the_fourth(repeats_a_forward_on_one_rank)),
    "persistent_weights": (zero3(stage3_param_persistence_threshold=10 * LAYER), some_blocks, reads_every_weight),
    "kept_weights": (zero3(**SMALL_MODEL), some_blocks, reads_every_weight),
    "a_lost_weight": (zero3(), SAME, from_the_fourth(loses_a_weight_on_one_rank)),
    "a_forward_between_backwards": (
        zero3(stage3_param_persistence_threshold=10 * LAYER),
        by_rank([0, 1], [0, 1]),
        has_a_forward_between_two_backwards_on_one_rank,
    ),
    "a_lost_weight_under_a_budget": (
        zero3({"memory_budget": 0}, stage3_param_persistence_threshold=2 * WIDTH),
        SAME,
        from_the_fourth(loses_a_persistent_weight_on_one_rank),
    ),
    "cached_weights": (zero3({"memory_budget": "100GB"}), some_blocks, plain_step, 8),
}


class TestAgreements(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("name", JOBS)
    def test_as_plain_torch(self, name):
        as_plain_torch(*JOBS[name])

    def test_a_rank_opens_a_phase_only_once_the_others_have_closed_it(self):
        metadata, ranks = mechanism("zero3.metadata"), mechanism("common.rank_sync").RankSync(None, None)
        exchange = metadata.MetadataExchange(None, ranks, mechanism("zero3.deadlocks").DeadlockCheck(None))
        on_demand = mechanism("zero3.on_demand").OnDemand(None, None, None, None, mock.Mock(), exchange, ranks)
        if dist.get_rank():
            on_demand.close_phase(metadata.Status())
        assert on_demand.open_phase(metadata.Status(frozen=7)).least.frozen == 7

    def test_one_rank_has_no_room_in_its_budget(self):
        as_plain_torch(zero3({"memory_budget": ["100GB", 0][dist.get_rank()]}), SAME)

    def test_ranks_that_always_run_other_halves_keep_their_plan(self):
        with engine_for(zero3(), lambda: Routed((WIDTH,) * 4)) as engine, traffic() as sent:
            engine.module.route = [[0, 1], [2, 3]][dist.get_rank()]
            exchanges = []
            for batch in batches(7):
                plain_step(engine, batch)
                engine.step()
                exchanges.append(sent().waited_for_later)
        assert exchanges[3:] == [5] * 4  # as each of two phases opens and closes, and at the step

    def test_a_persistent_weight_that_one_rank_has_gathered_for_a_part(self):
        with engine_for(zero3(stage3_param_persistence_threshold=10 * LAYER), Routed) as engine:
            expected = whole_weights(engine.module)
            engine.empty_partition_cache()
            engine.module.route = [dist.get_rank()]
            engine(batches(1)[0])
            with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
                assert torch.equal(torch.cat([param.flatten() for param in engine.module.parameters()]), expected)
