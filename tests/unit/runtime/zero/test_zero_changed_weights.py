# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A ZeRO-2 step that sends only the changed weights gives a plain gather's bits, even if a rank edits its copy."""

import sys
from unittest import mock

import deepspeed
import pytest
import torch

from unit.common import DistributedTest


def train(edits_a_copy, least_bytes):
    """Returns the weights, and how many plain gathers there were."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4)))
    config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), 2e-5), config=config)
    torch.manual_seed(deepspeed.comm.get_rank())
    module = sys.modules[type(engine.optimizer.weight_gather).__module__]  # of the fixes that this engine uses
    gather = module._GroupGather
    with (
        mock.patch.multiple(module, _LEAST_BYTES=least_bytes, _spare_bytes=lambda: 2**40),
        mock.patch.object(gather, "_gather_all", autospec=True, side_effect=gather._gather_all) as plain,
    ):
        for batch in torch.randn(3, 4, 32).to(engine.device, torch.bfloat16):
            engine.backward(engine(batch).square().mean())
            if edits_a_copy and deepspeed.comm.get_rank() == 0:
                model[3].weight.data.neg_()
            engine.step()
    engine.destroy()
    return torch.cat([param.detach().flatten() for param in model.parameters()]), plain.call_count


class TestChangedWeights(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("edits_a_copy", [False, True])
    def test_same_bits(self, edits_a_copy):
        (weights, plain), (expected, always_plain) = train(edits_a_copy, 0), train(edits_a_copy, 2**40)
        assert (plain, always_plain) == (2 + edits_a_copy, 3)  # the third step sends changes
        assert torch.equal(weights, expected)
