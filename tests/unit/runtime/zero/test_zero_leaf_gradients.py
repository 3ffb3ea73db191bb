# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A ZeRO-3 leaf module trains as in plain torch when none of its inputs needs a gradient."""

import copy

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, set_z3_leaf_modules

from unit.common import DistributedTest


class Leaf(torch.nn.Sequential):
    pass


class TestLeafGradients(DistributedTest):
    world_size = 2

    def test_leaf_is_the_first_layer(self):
        torch.manual_seed(0)
        model = torch.nn.Sequential(Leaf(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), torch.nn.Linear(4, 4))
        plain, batches = copy.deepcopy(model), torch.randn(2, 1, 4)
        set_z3_leaf_modules(model, [Leaf])
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": 3, "reduce_bucket_size": 20, "stage3_param_persistence_threshold": 0},
        }
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

        engine.backward(engine(batches[deepspeed.comm.get_rank()].to(engine.device)).square().mean())
        engine.step()
        plain(batches).square().mean().backward()
        torch.optim.SGD(plain.parameters(), lr=0.1).step()

        weights = [safe_get_full_fp32_param(param).cpu() for param in model.parameters()]
        engine.destroy()
        torch.testing.assert_close(weights, list(plain.parameters()))
