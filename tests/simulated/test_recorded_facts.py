"""What the recorder tells the report's forecast of a budget's uses."""

import pytest
import torch
from harness import DistributedTest
from harness.models import WIDTH
from harness.offload import build, config_for
from harness.training import engine_for, forward_backward, make_config, on_stock
from simulator import simulate

from deepspeed_overlay.observe import RECOMPUTATION_LABEL
from deepspeed_overlay.observe.recomputation import Recomputations
from deepspeed_overlay.observe.recorder import facts_of

ROWS, BLOCKS = 64, 6


class TestRecordedFacts(DistributedTest):
    device, timeout = "cpu", 400

    @pytest.mark.parametrize("checkpointing", [None, "reentrant", "non_reentrant"])
    def test_recomputations_are_labelled_and_weighed(self, checkpointing):
        config = on_stock(make_config(2), overlap_comm=False)
        with simulate(), engine_for(config, {"checkpointing": checkpointing}) as engine:
            recomputations = Recomputations(engine)
            with torch.profiler.profile() as profile:
                forward_backward(engine, torch.ones(ROWS, WIDTH))
            recomputations.close()
            assert not any("forward" in vars(block) for block in engine.module.blocks)
        recomputed, activation = BLOCKS * bool(checkpointing), 4 * ROWS * WIDTH
        assert sum(event.name == RECOMPUTATION_LABEL for event in profile.events()) == recomputed
        assert recomputed * activation <= recomputations.nbytes() <= 2 * recomputed * activation

    @pytest.mark.parametrize("pin_memory", [True, False])
    @pytest.mark.parametrize("path", ["zero2", "zero3"])
    def test_the_state_that_the_device_could_keep(self, path, pin_memory):
        engine = build(config_for(path, offload={"device": "cpu", "pin_memory": pin_memory}))
        weights = BLOCKS * 2 * WIDTH * (WIDTH + 1)
        assert facts_of(engine, 0)["offloaded_state_bytes"] == 12 * weights // 2 * pin_memory
        engine.destroy()
