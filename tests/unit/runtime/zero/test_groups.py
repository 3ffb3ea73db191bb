"""A block of a ZeRO-3 model is gathered, released and reduced as one, to stock's bits whatever happens inside it."""

import contextlib
from unittest import mock

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.faults import coalescing, race_prone
from harness.models import WIDTH, Block, Stack
from harness.subject import mechanism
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
BLOCKS = 3


class Adapted(nn.Module):
    """Uses its input twice, and looks at a child's weight, as PEFT's layers do."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH, bias=False)
        self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH)
        self.dropout = nn.Identity()

    def forward(self, x):
        return self.base(x) + self.b(self.a(self.dropout(x.to(self.a.weight.dtype))))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return self.weight * (x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt())


class Mixer(nn.Module):
    """Its tensors have three or more uses, so that the grouping of their sums shows in the bits."""

    def __init__(self, checkpointing=None):
        super().__init__()
        self.norm, self.q, self.k, self.v, self.rare = Norm(), Adapted(), Adapted(), Adapted(), nn.Linear(WIDTH, WIDTH)
        self.checkpointing, self.takes_the_rare_way, self.inside = checkpointing, False, lambda block: None

    def mix(self, x):
        self.normed = normed = self.norm(x)
        self.inside(self)
        mixed = torch.tanh(self.q(normed) * self.k(normed)) + self.v(normed)
        return x + (self.rare(mixed) if self.takes_the_rare_way else mixed)

    def forward(self, x):
        if self.checkpointing is None:
            return self.mix(x)
        return checkpoint(self.mix, x, use_reentrant=self.checkpointing == "reentrant")


def mixers(inside=None, around=None):
    def build():
        model = Stack(hidden=(), checkpointing=around)
        model.blocks.extend([nn.Linear(WIDTH, WIDTH), *(Mixer(inside) for _ in range(BLOCKS))])
        return model

    return build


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
CHECKPOINTING = [
    (None, None),
    *((kind, None) for kind in ("reentrant", "non_reentrant")),
    (None, "reentrant"),
    (None, "non_reentrant"),
]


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
        with mock.patch.object(mechanism("event_release.groups").GroupFinder, "regroup"):  # stock fails at these
            expected = train(CONFIG, mixers(), 3, CHANGES[name])
        with race_prone():
            assert_same(train(CONFIG, mixers(), 3, CHANGES[name]), expected)

    def test_without_the_marks_of_members_the_bits_would_differ(self):
        hooks = mechanism("event_release.module_hooks")
        with (
            mock.patch.object(hooks, "_plain_mark", lambda tensor: tensor),
            pytest.raises(AssertionError, match="not equal"),
        ):
            as_on_stock(mixers())

    @pytest.mark.parametrize(("inside", "around"), CHECKPOINTING)
    def test_a_block_takes_one_launch_for_its_large_weights_and_one_for_their_gradients(self, inside, around):
        gather, gradients = mechanism("event_release.gather"), mechanism("event_release.gradients")
        with (
            mock.patch.object(gather, "_COALESCED_BYTES_PER_RANK", 2 * LAYER),
            engine_for(CONFIG, mixers(inside, around)) as engine,
        ):
            for batch in batches(3):
                with (
                    mock.patch.object(gather, "all_gather_each", wraps=gather.all_gather_each) as gathers,
                    mock.patch.object(
                        gradients, "reduce_scatter_each", wraps=gradients.reduce_scatter_each
                    ) as reductions,
                ):
                    forward_backward(engine, batch)
                engine.step()
        assert [len(call.args[0]) for call in reductions.mock_calls] == [3] * BLOCKS
        assert min(len(call.args[0]) for call in gathers.mock_calls) == 3
        assert BLOCKS <= gathers.call_count <= 2 * BLOCKS

    def test_a_block_whose_backward_has_no_visible_end_is_not_grouped(self):
        class ByKeyword(Stack):
            def forward(self, x):
                for block in self.blocks:
                    x = block(x=x)
                return x.square().mean()

        with engine_for(CONFIG, ByKeyword) as engine:
            for batch in batches(3):
                forward_backward(engine, batch)
                engine.step()
            assert not engine.optimizer.parameter_offload.param_coordinator.module_hooks.schedule.groups.groups

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_an_input_that_gets_no_gradient_keeps_no_block_gathered(self, reentrant):
        def count(module, _, output):
            gathered = mechanism("event_release.weight_states").is_gathered
            note = lambda: counts.append(sum(map(gathered, engine.module.parameters())))  # noqa: E731
            return mechanism("common.backward_marks").mark(output, note)

        counts = []
        with engine_for(CONFIG, lambda: Conditioner(reentrant=reentrant)) as engine:
            engine.module.first.register_forward_hook(count)
            for batch in batches(4):
                forward_backward(engine, batch)
                engine.step()
        assert len(counts) == 4 and max(counts) <= 4, counts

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
        gather, counts = mechanism("event_release.gather"), []
        with engine_for(
            make_config(3, {**CONFIG["zero_optimization"], **SMALL_MODEL}, gradient_accumulation_steps=1)
        ) as engine:
            forward_backward(engine, batches(1)[0])
            engine.step()
            for batch in batches(3):
                with torch.no_grad(), mock.patch.object(gather, "_all_gather", wraps=gather._all_gather) as gathers:
                    engine(batch)
                counts.append(gathers.call_count)
        assert counts[0] and not any(counts[1:]), counts
