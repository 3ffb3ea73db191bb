# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Four ranks that play two nodes get the weights that flat collectives give."""

from unittest import mock

import deepspeed
import pytest
import torch

from unit.common import DistributedTest


def train(stage, collectives):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(15, 15) for _ in range(4)))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
        "zero_overlay": {"collectives": collectives},
        "zero_allow_untested_optimizer": True,
    }
    with mock.patch("socket.gethostname", lambda: f"node{deepspeed.comm.get_rank() // 2}"):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(deepspeed.comm.get_rank())
    for batch in torch.randn(4, 4, 15).to(engine.device):
        engine.backward(engine(batch).square().mean())
        engine.step()
    weights = [deepspeed.utils.safe_get_full_fp32_param(param) for param in model.parameters()]
    engine.destroy()
    return weights


class TestByNode(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize("stage", [2, 3])
    def test_same_weights(self, stage):
        with mock.patch("builtins.print") as log:
            by_node = train(stage, "by_node")
        assert ("sends by node" in str(log.mock_calls)) == (deepspeed.comm.get_rank() == 0)
        torch.testing.assert_close(by_node, train(stage, "flat"))
