# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO gives plain torch's weights, however a script pairs its forwards with calls of `loss.backward()`."""

import copy

import deepspeed
import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param

from unit.common import DistributedTest


def run(pairing, model, batch):
    first, second = model(batch).square().mean(), model(2 * batch).square().mean()
    if pairing == "a_backward_each":
        first.backward()
        second.backward()
    else:
        (first + second).backward()


class TestBackwardCalls(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("pairing", ["a_backward_each", "one_backward"])
    @pytest.mark.parametrize("stage", [2, 3])
    def test_two_forwards(self, stage, pairing):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        plain, batches = copy.deepcopy(model), torch.randn(2, 1, 4)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 20},
        }
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

        run(pairing, engine, batches[deepspeed.comm.get_rank()].to(engine.device))
        engine.step()
        run(pairing, plain, batches)
        torch.optim.SGD(plain.parameters(), lr=0.1).step()

        weights = [safe_get_full_fp32_param(param).cpu() for param in model.parameters()]
        engine.destroy()
        torch.testing.assert_close(weights, list(plain.parameters()))
