# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A ZeRO-2 step that sends only the changed weights gives a plain gather's bits, even if a rank edits its copy."""

from unittest import mock

import deepspeed
import pytest
import torch

from deepspeed_overlay.fixes.zero12 import weight_gather
from unit.common import DistributedTest


def train(edits_a_copy):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4)))
    config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), 2e-5), config=config)
    torch.manual_seed(deepspeed.comm.get_rank())
    for batch in torch.randn(3, 4, 32).to(engine.device, torch.bfloat16):
        engine.backward(engine(batch).square().mean())
        if edits_a_copy and deepspeed.comm.get_rank() == 0:
            model[3].weight.data.neg_()
        engine.step()
    engine.destroy()
    return torch.cat([param.detach().flatten() for param in model.parameters()])


class TestChangedWeights(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("edits_a_copy", [False, True])
    def test_same_bits(self, edits_a_copy):
        gather = weight_gather._GroupGather
        with (
            mock.patch.multiple(weight_gather, _LEAST_BYTES=0, _spare_bytes=lambda: 2**40),
            mock.patch.object(gather, "_gather_all", autospec=True, side_effect=gather._gather_all) as plain,
        ):
            weights = train(edits_a_copy)
        assert plain.call_count == 2 + edits_a_copy  # the third step sends changes
        assert torch.equal(weights, train(edits_a_copy))
