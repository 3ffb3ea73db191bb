# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-3's linear layers and its gradient norm take a shorter way, to the same weights."""

from unittest import mock

import deepspeed
import torch
from deepspeed.runtime.zero.linear import zero3_linear_wrap

from unit.common import DistributedTest


def train(has_fix):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
    model[2].weight.requires_grad_(False)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.01,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "overlap_comm": False},
        "zero_overlay": {"event_release": has_fix},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD([param for param in model.parameters() if param.requires_grad], 1.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    nodes = []
    with mock.patch.object(torch.nn.functional, "linear", zero3_linear_wrap):
        model[2].register_forward_hook(lambda *call: nodes.append(call[2].grad_fn.name()), prepend=True)
        for batch in torch.randn(3, 4, 8).to(engine.device):
            engine.backward(engine(batch).square().mean())
            engine.step()
    weight = deepspeed.utils.safe_get_full_fp32_param(model[0].weight)
    engine.destroy()
    return weight, set(nodes)


class TestLessHostWork(DistributedTest):
    world_size = [2, 4]

    def test_same_weights(self):
        (weight, nodes), (stock_weight, stock_nodes) = train(True), train(False)
        assert nodes == {"_LeanLinearBackward"} != stock_nodes
        torch.testing.assert_close(weight, stock_weight)
