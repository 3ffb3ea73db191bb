"""A `memory_budget` stays under its limit, whatever the script runs next, and hands its memory back."""

import contextlib
import copy
import gc
import io
import math
import weakref
from unittest import mock

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.checkpointed import BLOCKS, ROOMY, USES, Model, config_for
from harness.models import WIDTH
from harness.subject import mechanism
from harness.training import batches, engine_for, forward_backward, train
from simulator import simulate
from torch import nn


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


class Attention(nn.Module):
    """It takes the length first, as `nn.Transformer` does, and its memory grows with the square of that."""

    def forward(self, x):
        x = x.transpose(0, 1)
        return ((x @ x.transpose(1, 2)).softmax(-1) @ x).transpose(0, 1)


class LastLogits(Model):
    def forward(self, x, logits_to_keep=0):
        self.after = lambda hidden: hidden[-logits_to_keep:]
        return super().forward(x)


def frozen(**arguments):
    (model := LastLogits(**arguments)).blocks.requires_grad_(False)
    return model


def trains(length, rows=1, **keywords):
    return lambda engine: engine.backward(engine(torch.ones(length, rows, WIDTH), **keywords))


def evaluates_the_model(engine):
    with torch.no_grad():
        engine.module(torch.ones(256, 1, WIDTH))
    trains(8)(engine)


def freezes_all_but_one(engine, is_frozen=True):
    nn.ModuleList([engine.module.entry, *engine.module.blocks[:-1]]).requires_grad_(not is_frozen)
    trains(512)(engine)


# Name -> (the stage, the model, its first steps, and those that follow)
SURPRISES = {
    "the_blocks_set_the_peak": (
        2,
        lambda: Model(extra=Attention),
        trains(64),
        [trains(64, n) for n in range(2, 11)],
    ),
    "the_length_comes_first": (3, lambda: frozen(extra=Attention), trains(64), [trains(128)]),
    "more_logits": (
        2,
        lambda: LastLogits(vocabulary=512),
        trains(256, logits_to_keep=64),
        [trains(256, logits_to_keep=192)],
    ),
    "all_logits": (
        2,
        lambda: LastLogits(vocabulary=512),
        trains(256, logits_to_keep=64),
        [trains(256, logits_to_keep=0)],
    ),
    "unfrozen_blocks": (
        2,
        lambda: Model(extra=Attention),
        freezes_all_but_one,
        [lambda engine: freezes_all_but_one(engine, False)] * 2,
    ),
    "a_call_of_the_model": (3, lambda: frozen(vocabulary=256), trains(8), [evaluates_the_model]),
}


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
        assert (
            spared[4] == spared[7] == spared[10] == BLOCKS and 0 < spared[9] < BLOCKS and spared[5] == spared[11] == 0
        )

    @pytest.mark.parametrize("name", SURPRISES)
    def test_a_pass_that_needs_more_than_any_before_finds_room(self, name):
        stage, model, usual, later = SURPRISES[name]

        def peak(budget, capacity=math.inf):
            with simulate() as device, engine_for(config_for(stage, budget), model) as engine:
                device.memory.capacity = capacity
                for micro_step in [usual] * 6 + later:
                    micro_step(engine)
                    engine.step()
                return device.memory.peak_bytes

        budget = peak(None) * (135 if name == "unfrozen_blocks" else 101) // 100  # there a block must fit at first
        assert peak(budget, capacity=budget) <= budget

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

    @pytest.mark.parametrize("is_frozen", [False, True])
    def test_activations_reserve_only_what_they_take(self, is_frozen):
        with simulate(), engine_for(config_for(3, ROOMY), frozen if is_frozen else Model) as engine:
            for _ in range(7):
                trains(8)(engine)
                engine.step()
            spending = engine._spending
            assert spending.budget.reserved_for_activations == spending.activations.bytes_kept > 0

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
