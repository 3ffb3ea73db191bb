# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The offloaded update keeps 16-bit gradients on the host, and gives DeepSpeedCPUAdam's bits."""

import deepspeed
import pytest
import torch

from unit.common import DistributedTest


def train(stage, has_fix):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(70, 90), torch.nn.Linear(90, 3))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.01,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}},
        "zero_optimization": {"stage": stage, "offload_optimizer": {"device": "cpu", "pin_memory": True}},
        "zero_overlay": {"reduce_ring": has_fix, "event_release": has_fix},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    losses = []
    for batch in torch.randn(6, 4, 70).to(engine.device, torch.bfloat16):
        losses.append(engine(batch).square().mean())
        engine.backward(losses[-1])
        engine.step()
    ((master, state),) = engine.basic_optimizer.state.items()
    engine.destroy()
    return master.grad.dtype, [losses, master, state]


class TestOffloadedUpdate(DistributedTest):
    world_size = 2
    timeout = 400  # it may have to compile CPU Adam

    @pytest.mark.parametrize("stage", [2, 3])
    def test_as_on_stock(self, stage):
        (dtype, outcome), (stock_dtype, expected) = train(stage, True), train(stage, False)
        assert (dtype, stock_dtype) == (torch.bfloat16, torch.float32)
        torch.testing.assert_close(outcome, expected, rtol=0, atol=0)
