# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A ZeRO-1/2 step applies its gradients, even if the script ends the accumulation after the last backward."""

import deepspeed
import pytest
import torch

from unit.common import DistributedTest


class TestForcedStep(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("offload", ["none", "cpu"])
    @pytest.mark.parametrize("stage", [1, 2])
    def test_after_one_of_two_micro_batches(self, stage, offload):
        model = torch.nn.Linear(8, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 0.0,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 8, "offload_optimizer": {"device": offload}},
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 1), config=config)

        inputs = torch.full((1, 8), 1.0 + 2 * deepspeed.comm.get_rank(), device=engine.device)
        engine.backward(engine(inputs).sum())
        engine.set_gradient_accumulation_boundary(True)
        engine.step()

        engine.destroy()
        assert model.weight.tolist() == [[-1] * 8]
