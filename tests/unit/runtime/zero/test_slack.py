"""ZeRO-3 prefetches beside an embedding or a head only where that raises no rank's peak. See Note [Slack]."""

import contextlib
import functools
import gc
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from deepspeed.accelerator import get_accelerator
from harness import DistributedTest
from harness.models import WIDTH, Projection, Stack
from harness.subject import mechanism
from harness.training import assert_same, forward_backward, make_config, on_stock, train
from simulator import simulate

WIDE = 24 * WIDTH
LONG_BATCH = 2**20  # bytes that the loss takes, ten times the head's


class Headed(Stack):
    """Notes whether the block that runs next is on its way, in the entry's forward and in the head's backward."""

    def __init__(self, prefetched, loss_bytes):
        super().__init__(hidden=(4 * WIDTH,) * 7, bias=False, forward_stall_ms=1)
        self.entry, self.head = Projection(WIDTH, WIDE, False), Projection(WIDTH, WIDE, False)
        self.prefetched, self.loss_bytes = prefetched, loss_bytes
        self.entry.forward = functools.partial(self._enter, self.entry.forward)
        self.head.forward = functools.partial(self._leave, self.head.forward)

    def forward(self, x):
        x = self.entry(x)[:, :WIDTH]
        for block in self.blocks:
            x = block(x)
        logits = self.head(x)
        torch.zeros(self.loss_bytes, dtype=torch.uint8, device=x.device)
        return logits.square().mean()

    def _enter(self, forward, x):
        self._note("entry", self.blocks[0].up)
        return forward(x)

    def _leave(self, forward, x):
        return forward(mechanism("common.backward_marks").mark(x, lambda: self._note("head", self.blocks[-1].down)))

    def _note(self, place, layer):
        (weight,) = layer.parameters()
        self.prefetched[place] = hasattr(weight, "ds_residence") and weight.ds_residence.state.name == "PREFETCHED"


def run(config, loss_bytes, at_the_start=lambda accelerator: accelerator.reset_peak_memory_stats()):
    """Returns the outcome, where the last pass prefetched, and the peak above what is resident after a step."""

    def micro_step(engine, batch):
        if engine.micro_steps == 0:
            at_the_start(get_accelerator())
        if engine.micro_steps == 2:
            resident.append(get_accelerator().memory_allocated())
        loss = forward_backward(engine, batch)
        peaks.append(get_accelerator().memory_stats()["allocated_bytes.all.peak"])
        return loss

    prefetched, resident, peaks = {}, [], []
    gc.collect()
    with simulate() if get_accelerator().is_synchronized_device() else contextlib.nullcontext():
        steps = 6 // config["gradient_accumulation_steps"]
        outcome = train(config, lambda: Headed(prefetched, loss_bytes), steps, micro_step, expect_fix=True)
    return outcome, {place for place, did in prefetched.items() if did}, peaks[-1] - resident[0]


def without_slack():
    return mock.patch.object(mechanism("event_release.slack").Slack, "nbytes", lambda self: 0)


class TestSlack(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("accumulation", [1, 2])
    def test_under_the_peak_of_a_long_batch(self, accumulation):
        config = make_config(3, gradient_accumulation_steps=accumulation)
        expected = train(on_stock(config, overlap_comm=False), lambda: Headed({}, 0), 6 // accumulation)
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

    def test_not_where_one_rank_has_none(self):
        outcome, places, _ = run(make_config(3), LONG_BATCH * dist.get_rank())
        assert "head" not in places
        assert_same(outcome, train(on_stock(make_config(3), overlap_comm=False), lambda: Headed({}, 0), 3))

    def test_the_peak_of_building_the_model_gives_none(self):
        def build(accelerator):
            torch.zeros(64 * LONG_BATCH, dtype=torch.uint8, device=accelerator.current_device_name())

        assert run(make_config(3), LONG_BATCH, build)[1] == set()
