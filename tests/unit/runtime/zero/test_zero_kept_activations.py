# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A memory budget spares checkpointed blocks their recomputation, and changes no bit."""

import deepspeed
import pytest
import torch
from deepspeed.utils.torch import required_torch_version
from torch.utils.checkpoint import checkpoint

from unit.common import DistributedTest

CALLS = []


class Block(torch.nn.Linear):
    def forward(self, x):
        CALLS.append(self)
        return x + torch.nn.functional.dropout(super().forward(x), 0.1).tanh()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block(16, 16) for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x.square().mean()


def train(budget):
    """Returns the weights, and how often a block ran in the last step."""
    torch.manual_seed(0)
    model = Model()
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": 2},
        "zero_overlay": {"memory_budget": budget},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
    for batch in torch.randn(4, 4, 16).to(engine.device):
        CALLS.clear()
        engine.backward(engine(batch))
        engine.step()
    engine.destroy()
    return list(model.parameters()), len(CALLS)


class TestKeptActivations(DistributedTest):
    world_size = 2

    def test_same_bits_and_no_recomputation(self):
        if not required_torch_version(min_version=2.8):
            pytest.skip("before torch 2.8 only the matrix products are kept")
        (weights, calls), (expected, without_budget) = train("1000GB"), train("auto")
        assert all(map(torch.equal, weights, expected)) and (calls, without_budget) == (3, 6)
