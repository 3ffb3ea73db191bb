# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A weight that `zero.Init` has partitioned doesn't keep the rest of its model."""

import gc
import weakref

import deepspeed
import torch

from unit.common import DistributedTest


class TestInitLeak(DistributedTest):
    world_size = 2

    def test_kept_weight_keeps_no_other(self):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        deepspeed.zero.Init(module=model, mem_efficient_linear=False)
        kept, other = model[0].weight, weakref.ref(model[1].weight)

        del model
        gc.collect()

        assert hasattr(kept, "ds_tensor")
        assert other() is None
