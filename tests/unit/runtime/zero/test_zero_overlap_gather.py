# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""With ``overlap_gather``, a forward and any other reader still get the updated weights."""

import deepspeed
import torch

from unit.common import DistributedTest


def train(overlap_gather):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": 2, "overlap_comm": True},
        "zero_overlay": {"overlap_gather": overlap_gather},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
    torch.manual_seed(deepspeed.comm.get_rank())
    seen = []
    for batch in torch.randn(4, 4, 16).to(engine.device):
        loss = engine(batch).square().mean()
        engine.backward(loss)
        engine.step()
        seen += [loss.detach(), model[3].weight.detach().sum()]
    engine.destroy()
    return torch.stack(seen)


class TestOverlapGather(DistributedTest):
    world_size = 2

    def test_same_bits(self):
        assert torch.equal(train(True), train(False))
