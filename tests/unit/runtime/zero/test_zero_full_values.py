# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The setters of full values take a ZeRO-3 weight whose size the ranks don't divide."""

import deepspeed
import pytest
import torch
from deepspeed import utils

from unit.common import DistributedTest


class TestFullValues(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("setter", ["weight", "gradient", "vectorized"])
    def test_padded_partition(self, setter):
        model = torch.nn.Linear(3, 1, bias=False)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": 3, "reduce_bucket_size": 20},
        }
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        value = torch.tensor([[1.0, 2.0, 3.0]], device=engine.device)
        engine.backward(engine(torch.ones_like(value)).sum())

        if setter == "weight":
            utils.safe_set_full_fp32_param(model.weight, value)
        elif setter == "gradient":
            utils.safe_set_full_grad(model.weight, value)
        else:
            utils.safe_update_full_grad_vectorized([model.weight], lambda *_: value)

        # With no collective, which would hang if only the last rank had failed.
        get_partition = utils.safe_get_local_fp32_param if setter == "weight" else utils.safe_get_local_grad
        partition = get_partition(model.weight).tolist()
        engine.destroy()
        assert partition == [[1, 2], [3, 0]][deepspeed.comm.get_rank()]
