# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""hpZ computes with the frozen weights that a checkpoint has loaded."""

from unittest import mock

import deepspeed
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


class TestSecondaryShards(DistributedTest):
    world_size = 2

    @mock.patch.object(deepspeed.utils.groups, "_ZERO_PARAM_INTRA_PARALLEL_GROUP", None)
    def test_after_a_load(self, tmp_path):
        model = partly_frozen()
        engine = initialize(
            model,
            {
                "stage": 3,
                "reduce_bucket_size": 40,
                "stage3_param_persistence_threshold": 0,
                "zero_hpz_partition_size": 2,
            },
        )
        inputs = torch.ones(1, 4, device=engine.device)
        folder = [str(tmp_path)]
        deepspeed.comm.broadcast_object_list(folder, 0)

        with torch.no_grad():
            saved = engine(inputs)
            engine.save_checkpoint(folder[0])
            with deepspeed.zero.GatheredParameters(model[0].weight, modifier_rank=0):
                model[0].weight.zero_()
            engine.load_checkpoint(folder[0])
            loaded = engine(inputs)

        engine.destroy()
        assert torch.equal(loaded, saved)
