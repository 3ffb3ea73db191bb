"""A ZeRO-3 linear layer saves, and has checkpointing recompute, no more than torch's own."""

import functools
import weakref
from unittest import mock

import deepspeed
import pytest
import torch
from harness import DistributedTest
from harness.linear import assert_trains_as_stock, on_sequences, with_zero3_linear
from harness.models import WIDTH, Stack
from harness.scenarios import with_block
from harness.training import batches, engine_for, make_config
from torch import nn
from torch.utils import checkpoint as checkpointing
from torch.utils.flop_counter import FlopCounterMode

checkpoint = functools.partial(checkpointing.checkpoint, use_reentrant=False)


class Checkpointed(nn.Module):
    def __init__(self, body, frozen=False, **options):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH).requires_grad_(not frozen)
        self.run = functools.partial(checkpoint, body, **options)

    def forward(self, x):
        return x + self.run(self.linear, x.sin())


def last(linear, x):
    return linear(x.tanh())


def twice(linear, x):
    return linear(linear(x).tanh())


def nested(linear, x):
    return linear(checkpoint(last, linear, x).tanh())


def with_a_derivative(linear, x):
    (slope,) = torch.autograd.grad(linear(x).tanh().sum(), x, create_graph=True)
    return linear(slope)


def without_gradients_first(linear, x):
    with torch.no_grad():
        scale = linear(x).tanh()
    return linear(scale * x)


def borrowed_first(linear, x):
    """Only the layer's own call makes its weight a scheduled one, so forward begins with DeepSpeed's function."""
    return linear(nn.functional.linear(x, *linear.parameters()).tanh())


def keeping_products():
    return checkpointing.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


BLOCKS = {
    "last": lambda: Checkpointed(last),
    "frozen": lambda: Checkpointed(last, frozen=True),
    "twice": lambda: Checkpointed(twice),
    "nested": lambda: Checkpointed(nested),
    "with_a_derivative": lambda: Checkpointed(with_a_derivative),
    "without_gradients_first": lambda: Checkpointed(without_gradients_first),
    "selective": lambda: Checkpointed(twice, context_fn=keeping_products),
}


def flops(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


class TestRecomputing(DistributedTest):
    world_size = 2

    def test_stops_before_a_blocks_last_product(self):
        model, batch = functools.partial(Stack, checkpointing="non-reentrant"), batches(1)[0]
        with mock.patch.object(nn.functional, "linear", torch._C._nn.linear):  # an earlier engine has replaced it
            in_plain_torch = flops(lambda: model().to(batch.device)(batch.view(2, 2, WIDTH)).backward())
        with with_zero3_linear(), engine_for(make_config(3), model) as engine:
            counts = [flops(lambda: on_sequences(engine, batch)) for _ in range(4)]
        assert counts[0] > in_plain_torch and counts[1:] == [in_plain_torch] * 3

    @pytest.mark.parametrize("name", BLOCKS)
    def test_matches_stock(self, name):
        assert_trains_as_stock(with_block(BLOCKS[name]))

    def test_a_weight_that_is_first_scheduled_between_forward_and_recomputation(self):
        def micro_step(engine, batch):
            with deepspeed.zero.GatheredParameters(list(engine.module.blocks[1].parameters())):
                return on_sequences(engine, batch)

        assert_trains_as_stock(with_block(lambda: Checkpointed(borrowed_first, frozen=True)), micro_step)

    def test_a_weight_that_is_frozen_only_for_forward(self):
        def micro_step(engine, batch):
            linear = next(module for module in engine.module.modules() if isinstance(module, Checkpointed)).linear
            linear.requires_grad_(False)
            loss = engine(batch)
            linear.requires_grad_(True)
            engine.backward(loss)
            return loss

        assert_trains_as_stock(with_block(BLOCKS["twice"]), micro_step)


class TestInputs(DistributedTest):
    world_size = 2

    def test_only_a_layer_that_trains_holds_its_input(self):
        with with_zero3_linear(), engine_for(make_config(3), {"frozen": [2]}) as engine:
            inputs = []
            for block in engine.module.blocks[1:3]:
                block.down.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
                block.down.register_forward_pre_hook(
                    lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
                )
            loss = engine(batches(1)[0])
            assert [storage() is not None for storage in inputs] == [True, False]
            engine.backward(loss)
