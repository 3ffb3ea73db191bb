# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A step doesn't undo a load that has left the optimizer's state."""

import deepspeed
import torch

from unit.common import DistributedTest


def initialize(model, zero, **config):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    config.update(train_micro_batch_size_per_gpu=1, zero_optimization=zero, zero_allow_untested_optimizer=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config={"gradient_clipping": 0.0, **config})[0]


class TestStaleMasters(DistributedTest):
    world_size = 1

    def test_without_zero(self, tmp_path):
        engine = initialize(torch.nn.Linear(4, 4), {"stage": 0}, bf16={"enabled": True})
        inputs = torch.ones(1, 4, device=engine.device, dtype=torch.bfloat16)
        saved = engine.module.weight.tolist()
        engine.save_checkpoint(tmp_path)
        engine.backward(engine(inputs).sum())
        engine.step()

        engine.load_checkpoint(tmp_path, load_optimizer_states=False)
        engine.backward(0 * engine(inputs).sum())
        engine.step()

        engine.destroy()
        assert engine.module.weight.tolist() == saved
