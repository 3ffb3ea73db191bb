# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-3's `offload_states` serves a model with frozen weights."""

import deepspeed
import torch
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum

from unit.common import DistributedTest


def initialize(model, zero, **config):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    config.update(train_micro_batch_size_per_gpu=1, zero_optimization=zero, zero_allow_untested_optimizer=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config={"gradient_clipping": 0.0, **config})[0]


def partly_frozen():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[0].requires_grad_(False)
    return model


class TestOffloadedShards(DistributedTest):
    world_size = 2

    def test_frozen_weights(self):
        model = partly_frozen()
        engine = initialize(model, {"stage": 3, "reduce_bucket_size": 40, "stage3_param_persistence_threshold": 0})
        before = [param.ds_tensor.tolist() for param in model.parameters()]

        engine.offload_states(include=[OffloadStateTypeEnum.lp_params], pin_memory=False)
        offloaded = [param.ds_tensor.tolist() for param in model.parameters()]
        engine.reload_states()

        engine.destroy()
        assert offloaded == before == [param.ds_tensor.tolist() for param in model.parameters()]
