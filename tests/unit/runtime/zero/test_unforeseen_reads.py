"""Code that runs in backward without being one of the model's hooks gets stock's gradients, or an error."""

from unittest import mock

import pytest
import torch
from harness import DistributedTest
from harness.faults import race_prone
from harness.lifetimes import step
from harness.models import WIDTH, Stack
from harness.parity import as_on_stock
from harness.subject import mechanism
from harness.training import batches, engine_for, forward_backward, make_config
from torch.utils.checkpoint import checkpoint

ONE_BUCKET = {"reduce_bucket_size": 10**5}
ADVICE = r"uses the \.grad of blocks\.4\.up\.weight .* on any one of its trainable weights"
ZERO3_KINDS = "plain", "offloaded", "leaf", "moved"
STAGES = {"zero1_overlap": (1, {"overlap_comm": True}), "zero2": (2, {}), "zero3": (3, {})}


def config_for(name):
    stage, zero = STAGES[name]
    small_buckets = {"reduce_bucket_size": 2 * WIDTH * WIDTH} if stage == 3 else ONE_BUCKET
    return make_config(stage, small_buckets | zero, gradient_accumulation_steps=1)


def clip(weight):
    if weight.grad is not None:
        weight.grad.data.clamp_(-1e-3, 1e-3)


def replace(weight):
    weight.grad = None


def drop(weight):
    del weight.grad


def in_a_function(model, use):
    mark, forward = mechanism("common.backward_marks").mark, model.blocks[0].forward
    return mock.patch.object(model.blocks[0], "forward", lambda x: mark(forward(x), use))


def in_a_recomputation(model, use):
    def plant(_, __, output):
        if output.requires_grad:
            output.register_hook(lambda _: use())

    model.checkpointing = "reentrant"
    return model.blocks[0].register_forward_hook(plant)


def on_another_tensor(model, use):
    scale, forward = torch.ones((), device=batches(1).device, requires_grad=True), model.blocks[0].forward
    scale.register_hook(lambda _: use())
    return mock.patch.object(model.blocks[0], "forward", lambda x: forward(x) * scale)


def on_a_weight_in_a_recomputation(model, use):
    def plant(block, _, output):
        if output.requires_grad:
            handle = block.up.weight.register_hook(lambda _: handle.remove() or use())

    model.checkpointing = "reentrant"
    return model.blocks[0].register_forward_hook(plant)


def in_a_final_callback(model, use):
    return in_a_function(model, lambda: torch.autograd.Variable._execution_engine.queue_callback(use))


PLACES = {
    "function": in_a_function,
    "other_tensor": on_another_tensor,
    "recomputation": in_a_recomputation,
    "recomputed_weight": on_a_weight_in_a_recomputation,
    "callback": in_a_final_callback,
}
USES = {"clip": clip, "replace": replace, "drop": drop, "other_name": lambda weight: weight._grad}


def using_a_gradient(where, use="clip"):
    def micro_step(engine, batch):
        with PLACES[where](engine.module, lambda: USES[use](engine.module.blocks[4].up.weight)):
            return forward_backward(engine, batch)

    return micro_step


class GivesNoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class TestUnforeseenReads(DistributedTest):
    @pytest.mark.parametrize(
        ("where", "use"), sorted({(where, "clip") for where in PLACES} | {("function", use) for use in USES})
    )
    @pytest.mark.parametrize("name", STAGES)
    def test_a_gradient_that_has_gone_is_an_error(self, name, where, use):
        with engine_for(config_for(name)) as engine:
            for _ in range(3):
                step(engine, 1)
            with pytest.raises(RuntimeError, match=ADVICE):
                using_a_gradient(where, use)(engine, batches(1)[0])
            engine.module.zero_grad()  # which looks at every gradient, but not in backward

    @pytest.mark.parametrize("where", PLACES)
    @pytest.mark.parametrize("stage", [2, 3])
    def test_the_advice_gives_stocks_result(self, stage, where):
        def micro_step(engine, batch):
            if not engine.micro_steps:
                engine.module.blocks[2].up.weight.register_hook(lambda _: None)
            return using_a_gradient(where)(engine, batch)

        as_on_stock(make_config(stage, ONE_BUCKET), None, micro_step)

    @pytest.mark.parametrize("where", ["function", "other_tensor"])
    def test_zero1_reduces_again_what_it_has_sent_early(self, where):
        """A write through ``.data`` leaves no trace in the gradient's version."""

        def micro_step(engine, batch):
            return (using_a_gradient(where) if engine.global_steps >= 2 else forward_backward)(engine, batch)

        config = make_config(1, {"overlap_comm": None, **ONE_BUCKET}, gradient_accumulation_steps=1)
        as_on_stock(config, None, micro_step)

    @pytest.mark.parametrize("stage", [2, 3])
    def test_a_gradient_that_is_yet_to_come_is_none_as_on_stock(self, stage):
        def micro_step(engine, batch):
            with in_a_function(engine.module, lambda: seen.append(engine.module.blocks[0].up.weight.grad)):
                return forward_backward(engine, batch)

        seen = []
        as_on_stock(make_config(stage, ONE_BUCKET), None, micro_step)
        assert seen and not any(gradient is not None for gradient in seen)

    @pytest.mark.parametrize("stage", [1, 2, 3])
    def test_weights_have_their_own_class_after_backward(self, stage):
        with race_prone(), engine_for(make_config(stage)) as engine:
            for batch in batches(6):
                forward_backward(engine, batch)
                assert {type(param) for param in engine.module.parameters()} == {torch.nn.Parameter}
                engine.step()

    @pytest.mark.parametrize(
        ("stage", "kind"),
        [*((2, kind) for kind in ("plain", "compiled", "unused", "moved")), *((3, kind) for kind in ZERO3_KINDS)],
    )
    def test_a_block_that_runs_twice_is_no_error(self, stage, kind):
        """DeepSpeed, the fixes and torch all look at its weights after their first gradients have gone."""

        def model():
            stack = Stack(checkpointing="reentrant", leaves=[4] * (kind == "leaf"))
            stack.blocks[1] = stack.blocks[4]
            if kind == "leaf":
                stack.blocks[4].unused_expert = torch.nn.Linear(WIDTH, WIDTH)
            if kind == "compiled":
                product = torch.no_grad()(torch.compile(lambda x, weight: x @ weight, backend="eager"))
                stack.blocks[4].register_forward_hook(lambda block, _, out: out + product(out, block.up.weight))
            if kind == "moved":  # as the routers of transformers' Switch do
                stack.blocks[4].register_forward_pre_hook(lambda block, args: block.to(args[0].dtype) and None)
            if kind == "unused":  # its gradient hook runs all the same
                stack.blocks[0].forward = lambda x: GivesNoGradient.apply(x, stack.blocks[4].up.weight)
            return stack

        zero = {"offload_optimizer": {"device": "cpu"}} if kind == "offloaded" else {}
        with torch.compiler.set_stance("default"), engine_for(make_config(stage, zero), model) as engine:
            for _ in range(6):
                step(engine, 1)
            assert engine.global_steps == 3 and not engine.optimizer.reducer.hooks.may_look
        torch.compiler.reset()

    def test_a_nested_torch_style_backward_leaves_zero1_its_overlap(self):
        config = make_config(1, {"overlap_comm": None}, gradient_accumulation_steps=1)
        with race_prone(), engine_for(config) as engine:
            for batch in batches(4):
                scale = torch.ones((), device=batch.device, requires_grad=True)
                checkpoint(engine(batch).mul, scale, use_reentrant=True).backward()
                engine.step()
            assert engine.optimizer.reducer._speculation is not None
