"""ZeRO-3 prefetches beside an embedding or a head only where that raises no rank's peak. See Note [Slack]."""

import contextlib
import gc
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from deepspeed.accelerator import get_accelerator
from harness import DistributedTest
from harness.models import WIDTH, Stack
from harness.subject import mechanism
from harness.training import assert_same, forward_backward, make_config, on_stock, train
from simulator import simulate
from torch import nn

WIDE = 24 * WIDTH
LONG_BATCH = 2**20  # bytes that the loss takes, ten times the head's


class HeadWithLoss(nn.Linear):
    def forward(self, x):
        return cross_entropy(super().forward(x))


def cross_entropy(logits):
    rows = logits.repeat(64, 1)
    return nn.functional.cross_entropy(rows, torch.zeros(len(rows), dtype=torch.int64, device=rows.device))


LOSSES_IN_A_STEP = {
    "in_the_head": lambda model, x: model.head(x),
    "borrowed_head": lambda model, x: cross_entropy(nn.functional.linear(x, model.head.weight)),
    "tied_by_hand": lambda model, x: cross_entropy(nn.functional.linear(x, model.entry.weight)),
    "in_chunks": lambda model, x: cross_entropy(model.head(x)) + model.head(x[:1]).mean(),
}


class Headed(Stack):
    def __init__(self, loss=0):
        """`loss` names one, or gives the bytes that a plain one takes."""
        super().__init__(hidden=(4 * WIDTH,) * 7, bias=False, forward_stall_ms=1)
        self.entry = nn.Linear(WIDTH, WIDE, False)
        self.head = (HeadWithLoss if loss == "in_the_head" else nn.Linear)(WIDTH, WIDE, False)
        self.loss = loss

    def forward(self, x):
        x = self.entry(x)[:, :WIDTH]
        for block in self.blocks:
            x = block(x)
        if self.loss in LOSSES_IN_A_STEP:
            return LOSSES_IN_A_STEP[self.loss](self, x)
        logits = self.head(x)
        torch.zeros(self.loss, dtype=torch.uint8, device=x.device)
        return logits.square().mean()


def watch(model, prefetched):
    """Notes whether the block that runs next is on its way, in the entry's forward and in the head's backward."""

    def note(place, layer):
        (weight,) = layer.parameters()
        prefetched[place] = hasattr(weight, "ds_residence") and weight.ds_residence.state.name == "PREFETCHED"

    mark = mechanism("common.backward_marks").mark
    model.entry.register_forward_pre_hook(lambda *_: note("entry", model.blocks[0].up))
    model.head.register_forward_pre_hook(lambda _, args: mark(args[0], lambda: note("head", model.blocks[-1].down)))


def run(config, loss, at_the_start=lambda accelerator: accelerator.reset_peak_memory_stats()):
    """Returns the outcome, where the last pass prefetched, and the peak above what is resident after a step."""

    def micro_step(engine, batch):
        if engine.micro_steps == 0:
            watch(engine.module, prefetched)
            at_the_start(get_accelerator())
        if engine.micro_steps == 2:
            resident.append(get_accelerator().memory_allocated())
        result = forward_backward(engine, batch)
        peaks.append(get_accelerator().memory_stats()["allocated_bytes.all.peak"])
        return result

    prefetched, resident, peaks = {}, [], []
    gc.collect()
    with simulate() if get_accelerator().is_synchronized_device() else contextlib.nullcontext():
        steps = 6 // config["gradient_accumulation_steps"]
        outcome = train(config, lambda: Headed(loss), steps, micro_step, expect_fix=True)
    return outcome, {place for place, did in prefetched.items() if did}, peaks[-1] - resident[0]


def without_slack():
    return mock.patch.object(mechanism("event_release.slack").Slack, "nbytes", lambda self: 0)


class TestSlack(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("accumulation", [1, 2])
    def test_under_the_peak_of_a_long_batch(self, accumulation):
        config = make_config(3, gradient_accumulation_steps=accumulation)
        expected = train(on_stock(config, overlap_comm=False), Headed, 6 // accumulation)
        with without_slack():
            _, places, lean_peak = run(config, LONG_BATCH)
        assert not places
        outcome, places, peak = run(config, LONG_BATCH)
        assert places == {"entry", "head"} and peak <= lean_peak
        assert_same(outcome, expected)

    @pytest.mark.parametrize("accumulation", [1, 2])
    def test_not_where_the_head_sets_the_peak(self, accumulation):
        config = make_config(3, gradient_accumulation_steps=accumulation)
        for loss_bytes in (0, LONG_BATCH // 8, LONG_BATCH // 4):
            with without_slack():
                *_, lean_peak = run(config, loss_bytes)
            _, places, peak = run(config, loss_bytes)
            assert peak <= lean_peak and (loss_bytes or "head" not in places), (loss_bytes, places)

    @pytest.mark.parametrize("loss", LOSSES_IN_A_STEP)
    def test_not_where_the_loss_is_still_to_come(self, loss):
        with without_slack():
            *_, lean_peak = run(make_config(3), loss)
        assert run(make_config(3), loss)[2] <= lean_peak

    def test_not_where_one_rank_has_none(self):
        outcome, places, _ = run(make_config(3), LONG_BATCH * dist.get_rank())
        assert "head" not in places
        assert_same(outcome, train(on_stock(make_config(3), overlap_comm=False), Headed, 3))

    def test_the_peak_of_building_the_model_gives_none(self):
        def build(accelerator):
            torch.zeros(64 * LONG_BATCH, dtype=torch.uint8, device=accelerator.current_device_name())

        assert run(make_config(3), LONG_BATCH, build)[1] == set()
