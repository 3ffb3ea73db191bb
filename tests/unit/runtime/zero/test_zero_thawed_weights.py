# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A gradient that ZeRO would never apply is an error."""

import deepspeed
import pytest
import torch

from unit.common import DistributedTest


def initialize(model, zero, **config):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    config.update(train_micro_batch_size_per_gpu=1, zero_optimization=zero, zero_allow_untested_optimizer=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config={"gradient_clipping": 0.0, **config})[0]


def partly_frozen():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[0].requires_grad_(False)
    return model


class TestThawedWeights(DistributedTest):
    world_size = 2

    def test_the_error_names_the_weight(self):
        model = partly_frozen()
        engine = initialize(model, {"stage": 2, "reduce_bucket_size": 40})
        model.requires_grad_(True)

        with pytest.raises(RuntimeError, match="0.weight has a gradient"):
            engine.backward(engine(torch.ones(1, 4, device=engine.device)).sum())
        engine.destroy()
