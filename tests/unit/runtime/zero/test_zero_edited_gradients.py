# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""An offloaded ZeRO-2 optimizer clips by the norm of the gradient that the script has set."""

import deepspeed
import pytest
import torch

from unit.common import DistributedTest


def initialize(model, zero, **config):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    config.update(train_micro_batch_size_per_gpu=1, zero_optimization=zero, zero_allow_untested_optimizer=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config={"gradient_clipping": 0.0, **config})[0]


class TestEditedGradients(DistributedTest):
    world_size = 2

    def test_norm(self):
        model = torch.nn.Linear(16, 1, bias=False)
        zero = {"stage": 2, "reduce_bucket_size": 16, "offload_optimizer": {"device": "cpu"}}
        engine = initialize(model, zero, zero_force_ds_cpu_optimizer=False, gradient_clipping=1.0)

        engine.backward(engine(torch.ones(1, 16, device=engine.device)).sum())
        deepspeed.utils.safe_set_full_grad(model.weight, torch.full_like(model.weight, 3))
        engine.step()

        engine.destroy()
        assert float(engine.get_global_grad_norm()) == pytest.approx(12)
