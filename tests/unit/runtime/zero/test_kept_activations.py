"""A `memory_budget` spares checkpointed blocks their recomputation, and changes no bit."""

import contextlib
import copy
import functools
import gc
import io
import math
import weakref
from collections import Counter
from unittest import mock

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.faults import race_prone
from harness.models import WIDTH
from harness.subject import mechanism
from harness.traffic import traffic
from harness.training import LAYER, batches, engine_for, forward_backward, make_config, train
from harness.variants import AUTOCAST, BF16, OFFLOAD
from simulator import simulate
from torch import nn
from torch.utils.checkpoint import checkpoint

BLOCKS, STEPS, ROOMY = 4, 6, "1000GB"
CHECKPOINTS = {
    "non_reentrant": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "deepspeed": lambda *args: deepspeed.checkpointing.checkpoint(*args),
    "deepspeed_non_reentrant": lambda *args: deepspeed.checkpointing.non_reentrant_checkpoint(*args),
    "other_dropout": functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False),
    "selective": functools.partial(
        checkpoint,
        use_reentrant=False,
        context_fn=lambda: torch.utils.checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default]),
    ),
    "with_a_collective": lambda block, x: checkpoint(lambda x: block(Communicating()(x)), x, use_reentrant=False),
}
RUNS, USES = Counter(), ("activations", "weights")


class Block(nn.Module):
    """Its input has three uses, so the order of a sum shows."""

    def __init__(self, extra):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.extra = extra()

    def forward(self, x):
        RUNS["recomputed"] += mechanism("common.torch_private").in_backward()
        hidden = nn.functional.dropout(self.extra(self.gate(x).sigmoid() * self.up(x)), 0.2)
        return (x + self.down(hidden)).tanh()


class Model(nn.Module):
    def __init__(self, kind="non_reentrant", extra=nn.Identity, vocabulary=WIDTH, after=lambda x: x):
        super().__init__()
        self.entry, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, vocabulary)
        self.blocks = nn.ModuleList(Block(extra) for _ in range(BLOCKS))
        self.checkpoint, self.after = CHECKPOINTS[kind], after

    def forward(self, x):
        x = self.entry(x)
        for block in self.blocks:
            x = self.checkpoint(block, x)
        return self.head(self.after(x)).float().log_softmax(-1)[..., 0].mean()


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


class Communicating(nn.Module):
    def forward(self, x):
        dist.all_reduce(total := x.detach().mean().view(1))
        return x - total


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


def config_for(stage, budget=None, zero=None, **top_level):
    gc.collect()  # an earlier engine's peak would count
    zero = {"stage3_prefetch_bucket_size": 4 * LAYER, **(zero or {})}
    overlay = {} if budget is None else {"memory_budget": budget}
    return make_config(stage, zero, overlay, **{"gradient_accumulation_steps": 1} | top_level)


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


def peaks_and_spared(stage, kind, budget, lengths, caps=None):
    """The loss over a large vocabulary sets the peak."""
    peaks, spared = [], []
    with simulate() as device, engine_for(config_for(stage, budget), lambda: Model(kind, vocabulary=256)) as engine:
        for length, cap in zip(lengths, caps or [math.inf] * len(lengths), strict=True):
            device.reset_peak_memory_stats()
            device.memory.capacity = cap
            forward_backward(engine, torch.ones(1, length, WIDTH))
            peaks.append(device.memory.peak_bytes)
            spared.append(engine._spending.activations.blocks_kept if budget else 0)
            engine.step()
    return peaks, spared


class TestMemory(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize(
        ("stage", "kind", "first"),
        [(1, "non_reentrant", ""), (2, "reentrant", ""), *((3, "non_reentrant", use) for use in USES)],
    )
    def test_no_length_goes_over_the_budget_unless_it_would_without_one(self, stage, kind, first):
        deepspeed.zero.Init.param_id += 20_000  # as after many engines, which must not cost this one memory
        lengths = [128] * 5 + [132, 160, 160, 256, 256, 32, 400, 32]
        lean, _ = peaks_and_spared(stage, kind, None, lengths)
        budget = lean[9] + 3 * (lean[9] - lean[4]) // 5
        policy = mechanism("budget.policy")

        def share_out(room, uses):  # whatever the timed step has shown
            return policy.share_out(room, {name: use._replace(saved=name == first) for name, use in uses.items()})

        caps = [max(budget, own) for own in lean]  # past which the allocator raises
        with mock.patch.object(mechanism("budget.spending"), "share_out", share_out):
            _, spared = peaks_and_spared(stage, kind, budget, lengths, caps)
        assert spared[4] == spared[5] == spared[10] == BLOCKS and 0 < spared[9] < BLOCKS and spared[11] == 0

    def test_a_large_batch_that_never_reached_its_backward_is_not_taken_as_measured(self):
        with simulate() as device, engine_for(config_for(2, budget := 2 * 10**6), Model) as engine:
            for length in (128, 128, 128, 128, 1024):
                with (
                    mock.patch.object(engine.module.entry, "forward", side_effect=ValueError),
                    pytest.raises(ValueError),
                ):
                    engine(torch.ones(1, 1024, WIDTH))
                device.reset_peak_memory_stats()
                forward_backward(engine, torch.ones(1, length, WIDTH))
                assert device.memory.peak_bytes <= budget
                engine.step()

    def test_what_the_script_has_allocated_between_steps_is_given_room(self):
        with simulate() as device, engine_for(config_for(2, budget := 2 * 10**6), Model) as engine:
            for step in range(6):
                taken = torch.empty((budget - 800_000) * (step == 5), dtype=torch.uint8)
                device.reset_peak_memory_stats()
                forward_backward(engine, torch.ones(256, WIDTH))
                assert device.memory.peak_bytes <= budget
                assert (engine._spending.activations.blocks_kept == BLOCKS) == (step in (2, 3, 4))
                engine.step()
                del taken

    @pytest.mark.parametrize("kind", ["non_reentrant", "reentrant"])
    @pytest.mark.parametrize("how", ["empty_partition_cache", "offload_states", "no_backward"])
    def test_everything_is_handed_back(self, how, kind):
        with simulate(), engine_for(config_for(3, ROOMY), lambda: Model(kind)) as engine:
            for batch in batches(5):
                forward_backward(engine, batch)
                engine.step()
            losses, activations = [engine(batch)], engine._spending.activations
            assert activations.held_bytes() > 0
            if how == "no_backward":
                losses.clear()
            else:
                getattr(engine, how)(**({"include": [], "pin_memory": False} if how == "offload_states" else {}))
            assert activations.held_bytes() == 0

    def test_a_copy_of_the_model_runs_its_own_blocks_and_the_engine_can_be_freed(self):
        with simulate():
            engine, *_ = deepspeed.initialize(
                model=(model := Model()),
                optimizer=torch.optim.SGD(model.parameters(), 0.1),
                config=config_for(2, ROOMY),
            )
            for batch in batches(2):
                forward_backward(engine, batch)
            assert "forward" in vars(model.blocks[0])
            block = copy.deepcopy(model.blocks[0])
            engine.step()
            assert "forward" not in vars(model.blocks[0])
            forward_backward(engine, batch)
        nn.init.zeros_(block.down.weight), nn.init.zeros_(block.down.bias)
        assert torch.equal(block(batch), batch.tanh())
        reference = weakref.ref(model)
        del engine, model, _
        gc.collect()
        assert reference() is None

    @pytest.mark.parametrize(
        ("stage", "budget", "words"),
        [
            (2, ROOMY, "GB on the activations of 4 of 4 checkpointed blocks\n"),
            (3, ROOMY, "checkpointed blocks and 5.91e-05 GB on gathered weights\n"),
            (2, 0, "and keeps nothing, since this job needs"),
        ],
    )
    def test_one_line_says_what_the_budget_was_spent_on(self, stage, budget, words):
        with simulate(), contextlib.redirect_stdout(io.StringIO()) as log:
            train(config_for(stage, budget), Model, steps=9)
        assert log.getvalue().count("memory_budget is") == log.getvalue().count(words) == (dist.get_rank() == 0)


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
