"""A script that reads or edits a ZeRO-3 weight which stock would have gathered gets stock's result."""

import contextlib
import copy
import gc
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from deepspeed.utils import safe_get_full_grad
from harness import DistributedTest
from harness.lifetimes import initialize, step
from harness.models import WIDTH, Block, Stack
from harness.parity import as_on_stock
from harness.subject import mechanism
from harness.training import (
    LAYER,
    SMALL_MODEL,
    assert_same,
    batches,
    engine_for,
    forward_backward,
    make_config,
    on_any_rank,
    on_stock,
    train,
)

# Of the twelve matrices, stock keeps all, the last five, and the last seven.
SIZES = {
    "small": SMALL_MODEL,
    "past_the_reuse_distance": {"stage3_max_reuse_distance": 9 * LAYER, "stage3_prefetch_bucket_size": 0},
    "kept_by_prefetch": {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 8 * LAYER},
}
MODEL = {"bias": False}
any_size = pytest.mark.parametrize("size", SIZES)
LARGE = "past_the_reuse_distance"


def zero3(size, overlay=None):
    return make_config(3, {"reduce_bucket_size": 10**5, **SIZES[size]}, overlay, gradient_accumulation_steps=1)


def late_weight(engine):
    return engine.module.blocks[4].up.weight


def reading(read, first=3, ranks=(0, 1)):
    """A micro-step that adds what it reads between forward and backward to its loss."""

    def micro_step(engine, batch):
        loss = engine(batch)
        if engine.micro_steps >= first and dist.get_rank() in ranks:
            loss = loss + 1e-2 * read(engine)
        engine.backward(loss)
        return loss

    return micro_step


class Tagged(torch.nn.Parameter):
    def tag(self):
        return "mine"


def with_subclasses():
    model = Stack(**MODEL)
    for param in model.parameters():
        param.__class__ = Tagged
    return model


def penalty_on_the_matrices(engine):
    return sum(param.pow(2).sum() for param in engine.module.parameters() if param.ndim > 1)


def shapes(engine):
    sizes = ((p.ndim, p.dim(), p.numel(), len(p), *p.shape, p.size(-1)) for p in engine.module.parameters())
    return sum(number * sum(size) for number, size in enumerate(sizes))


class LateBorrower(Stack):
    calls = 0

    def forward(self, x):
        self.calls += 1
        loss = super().forward(x)
        return loss + self.blocks[4].up.weight.square().sum() if self.calls > 3 else loss


class TestReads(DistributedTest):
    @pytest.mark.parametrize("model", ["plain", "subclasses"])
    @pytest.mark.parametrize("first", [0, 3])
    @pytest.mark.parametrize("size", ["small", LARGE])
    def test_a_penalty_on_the_matrices(self, size, first, model):
        as_on_stock(
            zero3(size), MODEL if model == "plain" else with_subclasses, reading(penalty_on_the_matrices, first), 5
        )

    def test_shapes_are_stocks_and_gather_nothing(self):
        coordinator = mechanism("zero3.coordinator").Coordinator
        with mock.patch.object(coordinator, "serve_read", side_effect=AssertionError):
            as_on_stock(zero3(LARGE), MODEL, reading(shapes, first=0))

    @pytest.mark.parametrize("ranks", [[0, 1], [1]], ids=["all_ranks", "one_rank"])
    @any_size
    def test_between_forward_and_backward(self, size, ranks):
        as_on_stock(zero3(size), MODEL, reading(lambda engine: late_weight(engine).data.norm(), 3, ranks), 5)

    @pytest.mark.parametrize("ranks", [[0, 1], [1]], ids=["all_ranks", "one_rank"])
    @any_size
    def test_in_a_forward_and_again_after_it(self, size, ranks):
        def micro_step(engine, batch):
            blocks, norms = engine.module.blocks, []
            if engine.micro_steps < 3 or dist.get_rank() not in ranks:
                return forward_backward(engine, batch)
            weight, other = blocks[3].down.weight, late_weight(engine)
            with blocks[4].register_forward_pre_hook(lambda *_: norms.append(weight.data.norm())):
                loss = engine(batch)
            norms.append(other.data.norm())
            engine.backward(loss)
            return loss + sum(norms)

        as_on_stock(zero3(size), MODEL, micro_step, 5)

    def test_with_a_memory_budget(self):
        as_on_stock(zero3(LARGE, {"memory_budget": "100GB"}), MODEL, reading(penalty_on_the_matrices, 4), 6)

    @pytest.mark.parametrize("size", ["small", LARGE])
    def test_a_weight_that_a_parent_begins_to_borrow(self, size):
        as_on_stock(zero3(size), lambda: LateBorrower(**MODEL), steps=5)

    def test_in_a_pass_that_leaves_the_plan(self):
        def micro_step(engine, batch):
            engine.module.skipped = {5} if engine.micro_steps == 4 else set()
            return reading(lambda engine: engine.module.blocks[3].down.weight.data.norm(), 4, [1])(engine, batch)

        as_on_stock(zero3(LARGE), MODEL, micro_step, 5)

    def test_a_copy_and_the_class_of_a_subclass(self):
        with engine_for(zero3(LARGE), with_subclasses) as engine:
            step(engine, 3)
            loss, weight = engine(batches(1)[0]), late_weight(engine)
            assert isinstance(weight, Tagged) and weight.tag() == "mine"
            twin = copy.deepcopy(weight)
            assert type(twin) is Tagged and twin.shape == (WIDTH, WIDTH) and twin.any()
            engine.backward(loss)
            assert {type(param) for param in engine.module.parameters()} == {Tagged}

    def test_no_key_is_left_in_the_store(self):
        def keys():
            on_any_rank(True)
            count = store.num_keys()
            on_any_rank(True)
            return count

        store, counts = mechanism("common.rank_check").rendezvous_store(), []
        with engine_for(zero3(LARGE), MODEL) as engine:
            step(engine, 8 * engine.gradient_accumulation_steps())  # by then the log has read the ranks' waits
            for block in engine.module.blocks[3:5]:
                reading(lambda _, block=block: block.down.weight.data.norm())(engine, batches(1)[0])
                engine.step()
                counts.append(keys())
        assert counts[0] == counts[1]


class Communicating(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            on_any_rank(True)
        return x.square().mean()


class TestReadsThatIgnoreTheClass(DistributedTest):
    @pytest.mark.filterwarnings("ignore:To copy construct")
    def test_they_raise_and_the_advised_cure_gathers(self):
        with engine_for(zero3(LARGE), MODEL) as engine:
            step(engine, 3)
            loss, weight = engine(batches(1)[0]), late_weight(engine)
            for read in (torch.tensor, torch.jit.CompilationUnit("def f(x):\n  return x.tanh()\n").f):
                with pytest.raises(RuntimeError, match="released until backward"):
                    read(weight)
            assert torch.tensor(weight[...]).shape == (WIDTH, WIDTH)
            engine.backward(loss)
            assert [param.numel() for param in engine.module.parameters()] == [0] * 12


class TestReadsThatCannotBeServed(DistributedTest):
    def test_the_other_rank_waits_in_a_collective_of_the_scripts(self):
        with engine_for(zero3(LARGE), MODEL) as engine:
            step(engine, 3)
            loss = engine(batches(1)[0])
            for _ in range(2 * dist.get_rank()):  # the weight doesn't read as empty after the error
                with pytest.raises(
                    RuntimeError, match=r"blocks\.4\.up\.weight.*rank 0 has ended, or gone on.*GatheredParameters"
                ):
                    late_weight(engine).norm()
            on_any_rank(True)
            engine.backward(loss)

    def test_the_other_rank_has_ended(self):
        engine = initialize(zero3(LARGE), Stack(**MODEL))
        step(engine, 3)
        engine(batches(1)[0])
        if dist.get_rank():
            with pytest.raises(RuntimeError, match="rank 0 has ended"):
                late_weight(engine).norm()
        else:
            del engine
            gc.collect()
        on_any_rank(True)

    @pytest.mark.parametrize("ranks", [[0, 1], [1]], ids=["all_ranks", "one_rank"])
    def test_in_a_forward_with_collectives_of_its_own(self, ranks):
        def read(*_):
            with (
                pytest.raises(RuntimeError, match="blocks.3.down.weight") if ranks == [1] else contextlib.nullcontext()
            ):
                assert weight.data.norm() > 0

        with engine_for(zero3(LARGE), lambda: Communicating(**MODEL)) as engine:
            step(engine, 3)
            weight = engine.module.blocks[3].down.weight
            if dist.get_rank() in ranks:
                engine.module.blocks[4].register_forward_hook(read)
            assert step(engine, 1).isfinite()


EDITS = {
    "in_place": lambda weight: weight.detach().clamp_(-0.02, 0.02),
    "through_data": lambda weight: weight.data.clamp_(-0.02, 0.02),
    "keeping_the_norm": lambda weight: weight.data[::2].neg_(),
    "assigned": lambda weight: setattr(weight, "data", weight.data.clamp(-0.02, 0.02)),
}


class Editing(Block):
    """From its fourth call on it edits the weight of a layer inside it: in that layer's call, or after it."""

    def __init__(self, edit, after):
        super().__init__(WIDTH, bias=False)
        self.calls, self.edit, self.after = 0, edit, after

    def forward(self, x):
        def edit(*_):
            if self.calls > 3:
                self.edit(self.up.weight)

        self.calls += 1
        with (self.down if self.after else self.up).register_forward_pre_hook(edit):
            return super().forward(x)


def editing(edit, blocks=(4,), after=False):
    def build():
        model = Stack(**MODEL)
        for index in blocks:
            model.blocks[index] = Editing(edit, after)
        return model

    return build


def grouped(overlay=None):
    """A block is gathered as one. Stock keeps the last five matrices."""
    zero = {"stage3_prefetch_bucket_size": 2 * LAYER, "stage3_max_live_parameters": 5 * LAYER}
    return make_config(3, {**SIZES[LARGE], **zero}, overlay, gradient_accumulation_steps=1)


class TestEdits(DistributedTest):
    @pytest.mark.parametrize("edit", EDITS)
    @any_size
    def test_backward_sees_one_that_begins_in_a_later_forward(self, size, edit):
        as_on_stock(zero3(size), editing(EDITS[edit]), steps=6)

    @pytest.mark.parametrize("config", [zero3("small"), zero3(LARGE), grouped()], ids=["small", "large", "grouped"])
    def test_after_the_layers_call(self, config):
        as_on_stock(config, editing(EDITS["through_data"], after=True), steps=6)

    @pytest.mark.parametrize("overlay", [{}, {"memory_budget": "100GB"}], ids=["lean", "memory_budget"])
    def test_one_beyond_the_reuse_distance_is_dropped_as_on_stock(self, overlay):
        as_on_stock(grouped(overlay), editing(EDITS["through_data"], [0, 4]), steps=6)

    def test_on_one_rank(self):
        as_on_stock(zero3(LARGE), editing(lambda weight: dist.get_rank() and EDITS["through_data"](weight)), steps=6)

    def test_in_compiled_code(self):
        def build():
            model = editing(EDITS["through_data"])()
            model.blocks[4].edit = torch.compile(model.blocks[4].edit, backend="aot_eager")
            return model

        with torch.compiler.set_stance("default"):
            expected = train(on_stock(zero3(LARGE), overlap_comm=False), build, 6)
            run = train(zero3(LARGE), build, 6)
        torch.compiler.reset()
        assert_same(run, expected)

    def test_a_read_through_data_keeps_nothing(self):
        with engine_for(zero3(LARGE), editing(lambda weight: weight.data.sum())) as engine:
            step(engine, 4)
            engine(batches(1)[0])
            assert late_weight(engine).ds_status.name == "NOT_AVAILABLE"


class TestLastGradients(DistributedTest):
    @pytest.mark.parametrize(("size", "first"), [("small", 5), (LARGE, 1), (LARGE, 2)])
    def test_read_after_the_next_forward(self, size, first):
        as_on_stock(
            zero3(size), MODEL, reading(lambda engine: safe_get_full_grad(late_weight(engine)).norm(), first), 6
        )
