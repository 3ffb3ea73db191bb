# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""`loss.backward()` through two engines divides by the accumulation once."""

import deepspeed
import torch

from unit.common import DistributedTest


def initialize(model, zero, **config):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    config.update(train_micro_batch_size_per_gpu=1, zero_optimization=zero, zero_allow_untested_optimizer=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config={"gradient_clipping": 0.0, **config})[0]


class TestChainedEngines(DistributedTest):
    world_size = 2

    def test_the_first_engines_update(self):
        layers = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
        for layer in layers:
            torch.nn.init.ones_(layer.weight)
        zero = {"stage": 2, "reduce_bucket_size": 8}
        first, second = (initialize(layer, zero, gradient_accumulation_steps=4) for layer in layers)

        for _ in range(4):
            second(first(torch.ones(1, 1, device=first.device))).sum().backward()
            first.step()
            second.step()

        first.destroy()
        second.destroy()
        assert [layer.weight.item() for layer in layers] == [0, 0]
