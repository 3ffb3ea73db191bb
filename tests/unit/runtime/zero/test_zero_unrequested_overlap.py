# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Reductions that run under the next forward, or speculatively under ZeRO-1's backward, change no weight."""

import deepspeed
import pytest
import torch

from unit.common import DistributedTest


def train(stage, has_fix, edits_gradient):
    def double_a_gradient(_):
        model[5].weight.grad.mul_(2)

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(6)))
    config = {
        "train_micro_batch_size_per_gpu": 512,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 600},
        "zero_overlay": {"reduce_ring": has_fix},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
    torch.manual_seed(deepspeed.comm.get_rank())
    for batch in torch.randn(8, 512, 16).to(engine.device):
        if edits_gradient and engine.global_steps == 2:
            batch.requires_grad_().register_hook(double_a_gradient)
        engine.backward(engine(batch).square().mean())
        engine.step()
    weights = torch.cat([param.detach().flatten() for param in model.parameters()])
    engine.destroy()
    return weights


class TestUnrequestedOverlap(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize(("stage", "edits_gradient"), [(2, False), (1, False), (1, True)])
    def test_same_bits(self, stage, edits_gradient):
        assert torch.equal(train(stage, True, edits_gradient), train(stage, False, edits_gradient))
