# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-1 with sums in another dtype averages each of two backwards once."""

import deepspeed
import torch

from unit.common import DistributedTest


def initialize(model, zero, **config):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    config.update(train_micro_batch_size_per_gpu=1, zero_optimization=zero, zero_allow_untested_optimizer=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config={"gradient_clipping": 0.0, **config})[0]


class TestSecondBackward(DistributedTest):
    world_size = 2

    def test_sums_in_bf16(self):
        model = torch.nn.Linear(8, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        engine = initialize(model, {"stage": 1, "reduce_bucket_size": 8}, data_types={"grad_accum_dtype": "bf16"})

        for scale in (1, 2):
            inputs = torch.full((1, 8), scale * (1.0 + 2 * deepspeed.comm.get_rank()), device=engine.device)
            engine.backward(engine(inputs).sum())
        engine.step()

        engine.destroy()
        assert model.weight.tolist() == [[-6] * 8]
