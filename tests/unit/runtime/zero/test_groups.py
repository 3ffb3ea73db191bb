"""A block of a ZeRO-3 model is gathered, released and reduced as one, to stock's bits whatever happens inside it."""

import contextlib
from unittest import mock

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.faults import coalescing, race_prone
from harness.mixers import BLOCKS, CHECKPOINTING, mixers
from harness.models import WIDTH, Block, Stack
from harness.subject import mechanism
from harness.traffic import coalesced, traffic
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
from torch import nn
from torch.utils.checkpoint import checkpoint

CONFIG = make_config(3, {"stage3_prefetch_bucket_size": 4 * LAYER, "reduce_bucket_size": LAYER})


def from_the_fourth(change):
    """By then there are groups, and a plan."""

    def micro_step(engine, batch):
        return (
            change(engine, engine.module.blocks[2], batch)
            if engine.micro_steps >= 3
            else forward_backward(engine, batch)
        )

    return micro_step


def rare_way(engine, block, batch):
    block.takes_the_rare_way = engine.micro_steps != 4
    return forward_backward(engine, batch)


def member_called_alone(engine, block, batch):
    with torch.no_grad():
        alone = block.q(batch).sum()
    return forward_backward(engine, batch) + alone


def member_gathered_by_hand(engine, block, batch):
    def halve(_):
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.mul_(0.5)

    weight = block.v.base.weight
    block.inside = halve
    return forward_backward(engine, batch)


def backward_from_inside(engine, block, batch):
    """The block's output has no part in this loss."""
    engine(batch)
    loss = block.normed.square().mean()
    engine.backward(loss)
    return loss


def member_raises(engine, block, batch):
    def fail(*_):
        raise torch.OutOfMemoryError

    with block.k.a.register_forward_pre_hook(fail), contextlib.suppress(torch.OutOfMemoryError):
        engine(batch)
    return forward_backward(engine, batch)


def hook_reuses_a_members_input(engine, block, batch):
    with block.q.base.register_forward_pre_hook(lambda _, args: args[0] * args[0].sigmoid()):
        return forward_backward(engine, batch)


CHANGES = {
    change.__name__: from_the_fourth(change)
    for change in (
        rare_way,
        member_called_alone,
        member_gathered_by_hand,
        backward_from_inside,
        member_raises,
        hook_reuses_a_members_input,
    )
}


def as_on_stock(model, micro_step=forward_backward):
    expected = train(
        on_stock(CONFIG, overlap_comm=False, stage3_prefetch_bucket_size=0, reduce_bucket_size=10**5),
        model,
        4,
        micro_step,
    )
    with race_prone(), coalescing():
        assert_same(train(CONFIG, model, 4, micro_step, expect_fix=True), expected)


class Pruned(nn.Linear):
    def forward(self, x):
        self.weight.data[::2] = 0
        return super().forward(x)


class Conditioned(Block):
    def __init__(self, heeds):
        super().__init__(WIDTH, bias=False)
        self.heeds = heeds

    def forward(self, x, condition):
        return super().forward(x + condition if self.heeds else x)


class Conditioner(nn.Module):
    """Runs each block twice, with an input that it may ignore."""

    def __init__(self, heeds=False, reentrant=False):
        super().__init__()
        self.first, self.reentrant = nn.Linear(WIDTH, WIDTH, bias=False), reentrant
        self.blocks = nn.ModuleList(Conditioned(heeds) for _ in range(8))

    def forward(self, x):
        x = condition = self.first(x)
        for block in [*self.blocks] * 2:
            x = checkpoint(block, x, condition, use_reentrant=True) if self.reentrant else block(x, condition)
        return x.square().mean()


class TestGroups(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize(("inside", "around"), CHECKPOINTING)
    def test_stocks_bits(self, inside, around):
        as_on_stock(mixers(inside, around))

    @pytest.mark.parametrize("name", CHANGES)
    def test_stocks_bits_when_the_script_changes_course(self, name):
        if name not in ("member_gathered_by_hand", "backward_from_inside"):
            as_on_stock(mixers(), CHANGES[name])
            return
        with mock.patch.object(
            mechanism("zero3.param_group").GroupFinder, "regroup", return_value=set()
        ):  # stock fails at these
            expected = train(CONFIG, mixers(), 3, CHANGES[name])
        with race_prone():
            assert_same(train(CONFIG, mixers(), 3, CHANGES[name]), expected)

    def test_without_the_marks_of_members_the_bits_would_differ(self):
        hooks = mechanism("zero3.hooks")
        with (
            mock.patch.object(hooks, "_mark_without_callback", lambda tensor: tensor),
            pytest.raises(AssertionError, match="not equal"),
        ):
            as_on_stock(mixers())

    @pytest.mark.parametrize(("inside", "around"), CHECKPOINTING)
    def test_a_block_takes_one_launch_for_its_large_weights_and_one_for_their_gradients(self, inside, around):
        with (
            mock.patch.object(mechanism("common.collectives"), "_COALESCED_BYTES_PER_RANK", 2 * LAYER),
            engine_for(CONFIG, mixers(inside, around)) as engine,
        ):
            for batch in batches(3):
                with coalesced("all_gather") as gathers, coalesced("reduce_scatter") as reductions:
                    forward_backward(engine, batch)
                engine.step()
        assert reductions == [3] * BLOCKS
        assert sum(gathers) >= 3 * len(gathers)
        assert BLOCKS <= len(gathers) <= 2 * BLOCKS

    def test_a_block_whose_backward_has_no_visible_end_is_not_grouped(self):
        class ByKeyword(Stack):
            def forward(self, x):
                for block in self.blocks:
                    x = block(x=x)
                return x.square().mean()

        with engine_for(CONFIG, ByKeyword) as engine:
            found = []
            for block in engine.module.blocks:
                block.register_forward_pre_hook(lambda own, _: found.extend(map(torch.numel, own.parameters())))
            for batch in batches(3):
                forward_backward(engine, batch)
                engine.step()
            assert found and not any(found)

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_an_input_that_gets_no_gradient_keeps_no_block_gathered(self, reentrant):
        def count(module, _, output):
            note = lambda: counts.append(sum(p.numel() > 0 for p in engine.module.parameters()))  # noqa: E731
            return mechanism("common.backward_marks").mark(output, note)

        counts = []
        with engine_for(CONFIG, lambda: Conditioner(reentrant=reentrant)) as engine:
            engine.module.first.register_forward_hook(count)
            for batch in batches(4):
                forward_backward(engine, batch)
                engine.step()
        assert len(counts) == 4 and max(counts) <= 4, counts

    def test_a_gradient_from_several_reentrant_checkpoints_in_one_block_is_reduced_once(self):
        class InChunks(Block):
            def forward(self, x):
                whole = super().forward
                return torch.cat([checkpoint(whole, chunk, use_reentrant=True) for chunk in x.chunk(4)])

        def build():
            model = Stack(hidden=(), bias=False)
            model.blocks.extend([nn.Linear(WIDTH, WIDTH, False), *(InChunks(WIDTH, False) for _ in range(BLOCKS))])
            return model

        with engine_for(CONFIG, build) as engine, traffic() as sent:
            for batch in batches(6):
                sent()
                forward_backward(engine, batch)
                reduced = sent().reduced
                engine.step()
        assert reduced == (1 + 2 * BLOCKS) * LAYER

    def test_an_input_that_gets_a_gradient_on_one_rank(self):
        as_on_stock(lambda: Conditioner(heeds=dist.get_rank() == 0))

    def test_the_pass_that_adopts_them_keeps_an_edit_as_stock_does(self):
        def build():
            model = Stack()
            model.blocks[1].up = Pruned(WIDTH, WIDTH)
            return model

        config = {**CONFIG, "gradient_accumulation_steps": 1}
        assert_same(train(config, build, 4), train(on_stock(config, overlap_comm=False), build, 4))

    def test_an_evaluation_never_adopts_them(self):
        counts = []
        with engine_for(
            make_config(3, {**CONFIG["zero_optimization"], **SMALL_MODEL}, gradient_accumulation_steps=1)
        ) as engine:
            forward_backward(engine, batches(1)[0])
            engine.step()
            for batch in batches(3):
                with torch.no_grad(), traffic() as sent:
                    engine(batch)
                counts.append(sent().gathered)
        assert counts[0] and not any(counts[1:]), counts
