"""Scripts that fail on stock train as plain torch does."""

import deepspeed.comm as dist
import pytest
import torch
from deepspeed import utils
from deepspeed.accelerator import get_accelerator
from harness import DistributedTest
from harness.faults import race_prone
from harness.models import WIDTH, Block, Stack
from harness.older_releases import is_at_most
from harness.scenarios import Routed, with_block
from harness.training import assert_same, batches, engine_for, make_config, on_stock, train
from harness.variants import OFFLOAD, UNEVEN

KINDS = {
    "stage1": (1, {}),
    "stage2": (2, {}),
    "stage2_offload": (2, {"offload_optimizer": OFFLOAD}),
    "stage3": (3, {}),
    "stage3_offload": (3, {"offload_optimizer": OFFLOAD}),
    "stage3_stock_gathers": (3, {"reduce_scatter": False}),
}
ZERO3 = [kind for kind in KINDS if kind.startswith("stage3")]


def once(model, batch):
    loss = model(batch)
    needs_the_engine = hasattr(model, "backward") and is_at_most("0.18.2")
    model.backward(loss) if needs_the_engine else loss.backward()


def as_plain_torch(kind, build, passes=once, before_step=lambda model, plain: None):
    """`passes` runs the forwards and backwards of one step."""
    config = make_config(*KINDS[kind], gradient_accumulation_steps=1, gradient_clipping=0)
    torch.manual_seed(0)
    plain, ranks = build().to(get_accelerator().current_device_name()), dist.get_world_size()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.5)
    with race_prone(), engine_for(config, build) as engine:
        for step, batch in enumerate(batches(3)):
            passes(engine, batch)
            for rank in range(ranks):
                for module in plain.modules():
                    module.rank = rank
                passes(plain, batches(3, rank=rank)[step])
            for param in plain.parameters():
                param.grad = torch.zeros_like(param) if param.grad is None else param.grad / ranks
            before_step(engine.module, plain)
            engine.step()
            optimizer.step()
            optimizer.zero_grad()
        weights = [utils.safe_get_full_fp32_param(param) for param in engine.module.parameters()]
    torch.testing.assert_close(weights, list(plain.parameters()))


def twice_through_one_graph(model, batch):
    loss = model(batch)
    loss.backward(retain_graph=True)
    loss.backward()


def two_forwards_then_a_backward_each(model, batch):
    for loss in [model(batch), model(2 * batch)]:
        loss.backward()


def one_through_two_forwards(model, batch):
    (model(batch) + model(2 * batch)).backward()


def after_a_gradient_of_the_input(model, batch):
    loss = model(batch.requires_grad_())
    torch.autograd.grad(loss, batch, retain_graph=True)
    loss.backward()


BACKWARDS = {
    passes.__name__: passes
    for passes in (
        twice_through_one_graph,
        two_forwards_then_a_backward_each,
        one_through_two_forwards,
        after_a_gradient_of_the_input,
    )
}


class Experts(torch.nn.Module):
    """Each rank uses one of them."""

    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(Block(7, True) for _ in range(2))

    def forward(self, x):
        return self.experts[getattr(self, "rank", dist.get_rank()) % 2](x)


class ByKeyword(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = block(x=x)
        return x.square().mean()


def leaf_first(model):
    model.blocks.insert(0, Experts())
    utils.set_z3_leaf_modules(model, [Experts])
    return model


def leaves_by_keyword():
    model = ByKeyword(hidden=(WIDTH, 7))
    utils.set_z3_leaf_modules(model, [Block])
    return model


def routed_leaf():
    model = with_block(lambda: Routed(Block(7, False)))()
    utils.set_z3_leaf_modules(model, [Routed])
    return model


def halve_gradients(model, plain):
    for param, twin in zip(model.parameters(), plain.parameters(), strict=True):
        utils.safe_set_full_grad(param, utils.safe_get_full_grad(param) / 2)
        twin.grad /= 2


def halve_gradients_together(model, plain):
    utils.safe_update_full_grad_vectorized(list(model.parameters()), lambda gradient, _: gradient / 2)
    for twin in plain.parameters():
        twin.grad /= 2


def halve_weights(model, plain):
    for param, twin in zip(model.parameters(), plain.parameters(), strict=True):
        utils.safe_set_full_fp32_param(param, utils.safe_get_full_fp32_param(param) / 2)
        twin.data /= 2


SETTERS = {setter.__name__: setter for setter in (halve_gradients, halve_gradients_together, halve_weights)}


def past_the_engine(engine, batch):
    loss = engine.module(batch)
    engine.backward(loss / engine.gradient_accumulation_steps(), scale_wrt_gas=False)
    return loss


class TestStockFaults(DistributedTest):
    @pytest.mark.parametrize("stage", [1, 2, 3])
    def test_a_model_that_is_called_past_its_engine(self, stage):
        config = make_config(stage)
        expected = train(on_stock(config, overlap_comm=stage < 3))  # with it, ZeRO-3 races its own update
        with race_prone():
            run = train(config, micro_step=past_the_engine)
        assert_same(run, expected)

    @pytest.mark.parametrize("passes", BACKWARDS)
    @pytest.mark.parametrize("kind", KINDS)
    def test_backwards_and_forwards_in_any_pairing(self, kind, passes):
        as_plain_torch(kind, lambda: Stack(hidden=(WIDTH, 7), saves_view=True), BACKWARDS[passes])

    @pytest.mark.parametrize("kind", ZERO3)
    def test_a_leaf_whose_inputs_need_no_gradient(self, kind):
        as_plain_torch(kind, lambda: leaf_first(Stack(hidden=(WIDTH,))))

    @pytest.mark.parametrize("kind", ZERO3)
    def test_leaves_that_are_called_by_keyword(self, kind):
        as_plain_torch(kind, leaves_by_keyword)

    def test_a_leaf_cures_gradients_in_different_orders(self):
        as_plain_torch("stage3", routed_leaf)

    @pytest.mark.parametrize("setter", SETTERS)
    @pytest.mark.parametrize("kind", ["stage3", "stage3_offload"])
    def test_full_values_of_a_size_that_the_ranks_dont_divide(self, kind, setter):
        as_plain_torch(kind, lambda: Stack(**UNEVEN), before_step=SETTERS[setter])
