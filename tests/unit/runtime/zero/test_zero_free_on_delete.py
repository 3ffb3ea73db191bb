# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""An engine and its model are freed with their last reference."""

import gc
import weakref

import deepspeed
import pytest
import torch

from unit.common import DistributedTest


class TestFreeOnDelete(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("stage", [1, 2, 3])
    def test_one_collection_frees_the_engine_and_the_weights(self, stage):
        model = torch.nn.Linear(8, 8)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {"stage": stage},
            "zero_allow_untested_optimizer": True,
        }
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)[0]
        engine.backward(engine(torch.ones(1, 8, device=engine.device)).sum())
        engine.step()
        references = [weakref.ref(item) for item in (engine, model, model.weight)]

        del engine, model
        gc.collect()

        assert [reference() is None for reference in references] == [True] * 3
