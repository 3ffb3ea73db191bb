"""A `memory_budget` spares checkpointed blocks their recomputation, and changes no bit."""

import contextlib
from unittest import mock

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.checkpointed import BLOCKS, ROOMY, RUNS, STEPS, Communicating, Model, config_for
from harness.faults import race_prone
from harness.models import WIDTH
from harness.subject import mechanism
from harness.traffic import traffic
from harness.training import LAYER, forward_backward, train
from harness.variants import AUTOCAST, BF16, OFFLOAD
from torch import nn


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls % 3)


class Masking(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        self.weight.data[::2] *= 0.5
        return super().forward(x)


class PassingOn(nn.Module):
    """NCCL doesn't count these calls among its collectives."""

    def forward(self, x):
        received, peer = torch.empty_like(x), 1 - dist.get_rank()
        mechanism("common.nodes").pass_on(x.detach(), received, peer, peer, None)
        return x + received


class Tallying(nn.Module):
    def __init__(self):
        super().__init__()
        self.tally = torch.zeros(())

    def forward(self, x):
        return x * (1 + self.tally.add_(1).item() % 3)


class LateAverage(nn.Module):
    """No version counter shows its writes."""

    is_on = False

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        if self.is_on:
            self.mean.data.lerp_(x.detach().mean(0), 0.1)
        return x - self.mean


class FusedSquare(torch.autograd.Function):
    """Its backward writes to what it has saved, which no version counter shows."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].data.mul_(2 * gradient)


class Fused(nn.Module):
    def forward(self, x):
        return FusedSquare.apply(x)


class Overwriting(nn.Linear):
    """As a fused kernel does, which no version counter shows."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        product = super().forward(x)
        product.data.mul_(2)
        return product


def run_and_spared(config, model, micro_step=forward_backward):
    """Also the blocks that the last micro-batch didn't recompute, and the products that it didn't make again."""
    products = mechanism("budget.products").Products
    real = products._replay

    def replay(self, call, multiply):
        RUNS["replayed"] += bool(self._products) and self._products[0][0] == call
        return real(self, call, multiply)

    def counted(engine, batch):
        RUNS.clear()
        return micro_step(engine, batch)

    with mock.patch.object(products, "_replay", replay):
        run = train(config, model, STEPS, counted)
    return run, (BLOCKS - RUNS["recomputed"], RUNS["replayed"])


def spared_with_the_same_bits(stage, model, budget=ROOMY, micro_step=forward_backward, **config):
    expected, _ = run_and_spared(config_for(stage, **config), model, micro_step)
    run, spared = run_and_spared(config_for(stage, budget, **config), model, micro_step)
    torch.testing.assert_close(run._asdict(), expected._asdict(), rtol=0, atol=0)
    return spared


ALL_SKIPPED, NOTHING = (BLOCKS, 0), (0, 0)


def all_products(per_block=3):
    return 0, per_block * BLOCKS


class TestSameBits(DistributedTest):
    @pytest.mark.parametrize("kind", ["non_reentrant", "reentrant", "deepspeed", "deepspeed_non_reentrant"])
    @pytest.mark.parametrize("stage", [1, 2, 3])
    def test_each_kind_of_checkpointing(self, stage, kind):
        spared = spared_with_the_same_bits(stage, lambda: Model(kind))
        assert spared == (ALL_SKIPPED if kind == "non_reentrant" else all_products())

    @pytest.mark.parametrize("stage", [1, 2, 3])
    def test_room_for_no_block_for_half_of_them_and_for_all(self, stage):
        """A size in bytes would have to know this device's workspaces, so the room is given."""
        kept = []

        def micro_step(engine, batch):
            loss = forward_backward(engine, batch)
            kept.append(engine._spending.activations.bytes_kept)
            return loss

        run_and_spared(config_for(stage, ROOMY), Model, micro_step)
        for blocks in (0, BLOCKS // 2, BLOCKS):
            room = mock.Mock(return_value=int(kept[-1] * (blocks + 0.5) / BLOCKS))
            with mock.patch.object(mechanism("budget.activations").Activations, "_room", room):
                assert spared_with_the_same_bits(stage, Model) == (blocks, 0)

    @pytest.mark.parametrize(
        "config",
        [
            {"gradient_accumulation_steps": 2, **BF16},
            {"torch_autocast": AUTOCAST},
            {"zero": {"offload_optimizer": OFFLOAD}},
        ],
        ids=["bf16", "autocast", "offload"],
    )
    @pytest.mark.parametrize("stage", [2, 3])
    def test_other_configs(self, stage, config):
        assert spared_with_the_same_bits(stage, Model, **config) == ALL_SKIPPED

    def test_zero3_blocks_without_a_group_are_recomputed_for_their_fetches(self):
        spared = spared_with_the_same_bits(3, Model, zero={"stage3_max_live_parameters": 2 * LAYER})
        assert spared == all_products()

    @pytest.mark.parametrize("extra", ["batch_norm", "counting", "tallying", "masking"])
    @pytest.mark.parametrize("kind", ["non_reentrant", "reentrant"])
    def test_a_block_whose_forward_changes_it_is_always_recomputed(self, kind, extra):
        extra = {
            "batch_norm": lambda: nn.BatchNorm1d(WIDTH),
            "counting": Counting,
            "tallying": Tallying,
            "masking": Masking,
        }[extra]
        assert spared_with_the_same_bits(2, lambda: Model(kind, extra)) == NOTHING

    @pytest.mark.parametrize("kind", ["non_reentrant", "reentrant"])
    def test_a_buffer_that_begins_to_change_after_the_trial(self, kind):
        def micro_step(engine, batch):
            for block in engine.module.blocks:
                block.extra.is_on = engine.global_steps >= 3
            return forward_backward(engine, batch)

        assert spared_with_the_same_bits(2, lambda: Model(kind, LateAverage), micro_step=micro_step) == NOTHING

    @pytest.mark.parametrize(("stage", "kind"), [(2, "non_reentrant"), (2, "reentrant"), (3, "non_reentrant")])
    def test_weights_that_are_edited_between_forward_and_backward(self, stage, kind):
        def micro_step(engine, batch):
            loss, weight = engine(batch), engine.module.blocks[0].up.weight
            if engine.global_steps == STEPS - 1:
                with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
                    weight.data.mul_(weight.data.abs() > 0.05)
            engine.backward(loss)
            return loss

        assert spared_with_the_same_bits(stage, lambda: Model(kind), micro_step=micro_step) == NOTHING

    def test_a_pass_without_gradients_between_forward_and_backward(self):
        def micro_step(engine, batch):
            loss = engine(batch)
            with torch.no_grad():
                reference = engine(batch.flip(0))
            engine.backward(loss - reference)
            return loss

        assert spared_with_the_same_bits(2, Model, micro_step=micro_step) == ALL_SKIPPED

    def test_a_zero3_weight_that_forward_edits(self):
        assert spared_with_the_same_bits(3, lambda: Model(extra=Masking))[0] == 0

    def test_a_recomputation_with_other_random_numbers_is_kept(self):
        assert spared_with_the_same_bits(2, lambda: Model("other_dropout")) == NOTHING

    def test_selective_checkpointing_is_left_alone(self):
        assert spared_with_the_same_bits(2, lambda: Model("selective")) == NOTHING

    def test_a_second_backward_does_not_get_what_the_first_has_overwritten(self):
        def micro_step(engine, batch):
            loss = engine(batch)
            torch.autograd.grad(loss, engine.module.blocks[0].up.bias, retain_graph=True)
            engine.backward(loss)
            return loss

        assert (
            spared_with_the_same_bits(
                1, lambda: Model(extra=Fused), micro_step=micro_step, zero={"overlap_comm": False}
            )
            == NOTHING
        )

    def test_products_are_not_replayed_for_another_slice_of_their_input(self):
        class BySlices(Model):
            def forward(self, x):
                return self.checkpoint(self.blocks[0], x).square().mean()

        def micro_step(engine, batch):
            forward_backward(engine, batch.clone().requires_grad_())  # which can pass the trial
            first, second, third = batch.requires_grad_()[:3]
            losses = [engine(first), engine(second)]
            engine.backward(losses[0])
            losses.append(engine(third))
            engine.backward(losses[1])
            return losses[1]

        assert spared_with_the_same_bits(1, lambda: BySlices("reentrant"), micro_step=micro_step)[1] == 3

    def test_a_product_that_a_kernel_overwrites(self):
        assert spared_with_the_same_bits(2, lambda: Model("reentrant", Overwriting)) == all_products(4)

    def test_a_saved_tensor_that_the_script_overwrites_is_recomputed(self):
        assert spared_with_the_same_bits(2, lambda: Model(after=lambda x: x.mul_(2))) == (BLOCKS - 1, 0)

    @pytest.mark.parametrize("kind", ["non_reentrant", "reentrant"])
    def test_two_forwards_before_a_backward(self, kind):
        def micro_step(engine, batch):
            engine.backward(loss := engine(batch) + engine(batch.flip(0) * 2))
            return loss

        spared = spared_with_the_same_bits(1, lambda: Model(kind), micro_step=micro_step, zero={"overlap_comm": False})
        assert spared == (ALL_SKIPPED if kind == "non_reentrant" else (-BLOCKS, 6 * BLOCKS))

    def test_a_block_that_is_called_twice_with_one_input_replays_neither_call(self):
        class Twice(Model):
            def forward(self, x):
                x = self.entry(x)
                with torch.no_grad():
                    target = self.blocks[0](x)
                return (self.checkpoint(self.blocks[0], x) - target).square().mean()

        assert spared_with_the_same_bits(2, lambda: Twice("reentrant"))[1] == 0

    @pytest.mark.parametrize("stage", [2, 3])
    def test_one_rank_alone_has_room_and_sends_the_same(self, stage):
        sent = []

        def micro_step(engine, batch):
            with traffic() as since:
                loss = forward_backward(engine, batch)
            sent.append(((latest := since()).gathers, latest.reductions))
            return loss

        spared = spared_with_the_same_bits(stage, Model, [ROOMY, 0][dist.get_rank()], micro_step)
        assert spared == [ALL_SKIPPED, NOTHING][dist.get_rank()] and sent[:STEPS] == sent[STEPS:]

    @pytest.mark.parametrize("where", ["inside", "around", "point_to_point"])
    @pytest.mark.parametrize("stage", [2, 3])
    def test_a_recomputation_that_communicates_still_runs(self, stage, where):
        model = {
            "inside": lambda: Model(extra=Communicating),
            "around": lambda: Model("with_a_collective"),
            "point_to_point": lambda: Model(extra=PassingOn),
        }[where]
        unseen = mock.patch.object(mechanism("budget.trial").torch_private, "count_collectives", lambda: 0)
        with unseen if where == "point_to_point" and stage == 2 else contextlib.nullcontext():
            assert spared_with_the_same_bits(stage, model, [ROOMY, 0][dist.get_rank()])[0] == 0


class TestRaces(DistributedTest):
    @pytest.mark.parametrize("kind", ["non_reentrant", "reentrant"])
    def test_zero3_gathers_a_kept_block_before_its_backward_reads_it(self, kind):
        with race_prone():
            assert any(run_and_spared(config_for(3, ROOMY), lambda: Model(kind))[1])


class TestOtherSizes(DistributedTest):
    world_size = [1, 4]

    @pytest.mark.parametrize("stage", [2, 3])
    def test_same_bits(self, stage):
        has_stocks_gathers = stage == 3 and dist.get_world_size() == 1
        assert spared_with_the_same_bits(stage, Model) == (all_products() if has_stocks_gathers else ALL_SKIPPED)


@pytest.mark.parametrize(
    ("room", "weights_save", "expected"),
    [
        (5, 0.0, (5, 0)),
        (25, 0.0, (20, 5)),
        (99, 0.0, (20, 10)),
        (15, 0.5, (5, 10)),
        (15, 0.1, (15, 0)),
        (-1, 1, (0, 0)),
    ],
)
def test_the_use_that_saves_most_for_a_byte_comes_first(room, weights_save, expected):
    policy = mechanism("budget.policy")
    shares = policy.share_out(room, {"activations": policy.Use(20, 0.25), "weights": policy.Use(10, weights_save)})
    assert (shares["activations"], shares["weights"]) == expected
