"""Delays make each race certain on a GPU: the weights are right with its fence, and wrong without."""

import pytest
import torch
from harness import DistributedTest
from harness.race_cases import RACE_CASES
from harness.training import assert_same, on_any_rank


@pytest.mark.parametrize("name", RACE_CASES)
class TestRaces(DistributedTest):
    world_size = 2
    device = "cuda"

    def test_fence_prevents_the_race(self, name):
        case = RACE_CASES[name]
        expected = case.reference()
        assert_same(case.run(fenced=True), expected)
        torch.cuda.empty_cache()
        unfenced = case.run(fenced=False)
        assert on_any_rank(not torch.equal(unfenced.weights, expected.weights)), "the delays didn't open the race"


class TestRacesOnEightRanks(DistributedTest):
    world_size = 8
    device = "cuda"

    @pytest.mark.parametrize("name", ["overwrite_5606_stage2", "zero3_weight_memory_reused_early"])
    def test_fenced_run_is_right(self, name):
        case = RACE_CASES[name]
        case = case._replace(model={**case.model, "hidden": case.model.get("hidden", (32,) * 3)[:4]})
        assert_same(case.run(fenced=True), case.reference())
