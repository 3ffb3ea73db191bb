# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The global stack of running modules doesn't keep a ZeRO-3 model that was dropped without `destroy()`."""

import gc
import weakref

import deepspeed
import torch

from unit.common import DistributedTest


class TestModuleStackLeak(DistributedTest):
    world_size = 2

    def test_dropped_model_is_freed(self):
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
        engine = deepspeed.initialize(model=torch.nn.Linear(4, 4), config=config)[0]
        with torch.no_grad():
            engine(torch.ones(1, 4, device=engine.device))
        model = weakref.ref(engine.module)

        del engine
        gc.collect()

        assert model() is None
