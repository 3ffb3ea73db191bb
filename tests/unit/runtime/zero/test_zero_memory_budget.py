# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A memory budget keeps ZeRO-3's weights gathered between micro-batches, and changes no bit."""

import importlib
from unittest import mock

import deepspeed
import torch

from unit.common import DistributedTest


def train(budget):
    """Returns the weights, and how many the last micro-batch gathered."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16, False) for _ in range(8)))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_live_parameters": 600},
        "zero_overlay": {"memory_budget": budget},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
    beside = type(engine.optimizer.reducer).__module__  # the copy of the fixes that this engine uses
    gatherer = importlib.import_module("..all_gather", beside).AllGatherer
    for batch in torch.randn(8, 4, 16).to(engine.device):
        with mock.patch.object(gatherer, "start", autospec=True, side_effect=gatherer.start) as gathers:
            engine.backward(engine(batch).square().mean())
        engine.step()
    weights = list(map(deepspeed.utils.safe_get_full_fp32_param, model.parameters()))
    engine.destroy()
    return weights, sum(len(call.args[1]) for call in gathers.mock_calls)


class TestMemoryBudget(DistributedTest):
    world_size = 2

    def test_same_bits_and_no_gather_in_a_steps_second_micro_batch(self):
        (weights, gathered), (expected, without_budget) = train("1000GB"), train("auto")
        assert all(map(torch.equal, weights, expected)) and gathered == 0 < without_budget
