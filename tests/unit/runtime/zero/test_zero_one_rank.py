# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""On one rank, ZeRO-3 prefetches offloaded weights as it prefetches the shards of several."""

import deepspeed
import torch

from unit.common import DistributedTest


def train(has_fix):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(6)))
    sizes = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu", "pin_memory": True}, **sizes},
        "zero_overlay": {"event_release": has_fix},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
    for batch in torch.randn(4, 4, 8).to(engine.device):
        engine.backward(engine(batch).square().mean())
        engine.step()
    assert (engine.optimizer.reducer is not None) == has_fix
    shards = [param.ds_tensor.clone() for param in model.parameters()]
    engine.destroy()
    return shards


class TestOneRank(DistributedTest):
    world_size = 1

    def test_as_on_stock(self):
        torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)
