"""The waits and releases show in a profile."""

import pytest
import torch
from harness import DistributedTest
from harness.training import LAYER, make_config, train
from simulator import simulate

LABELS = {
    2: {"wait_for_budget", "wait_for_used_parameters", "wait_for_reductions"},
    3: {"wait_for_gather", "release_weight", "release_gradients"},
}


class TestLabels(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("stage", LABELS)
    def test_they_reach_the_profiler(self, stage):
        config = make_config(stage, {"reduce_bucket_size": LAYER // 2}, {"reduce_budget": 0})
        with simulate(), torch.profiler.profile() as profile:
            train(config, {"hidden": (32, 32)}, steps=1, expect_fix=True)
        assert {f"zero_overlay::{label}" for label in LABELS[stage]} <= {event.name for event in profile.events()}
