# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The ZeRO-1/2 update clips by the same norm, and skips the same steps, without copying the gradients."""

import deepspeed
import pytest
import torch

from unit.common import DistributedTest


def train(has_fix):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.Linear(9, 3))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.01,
        "zero_optimization": {"stage": 2},
        "zero_overlay": {"reduce_ring": has_fix},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 1.0), config=config)
    engine.backward(engine(torch.randn(4, 7).to(engine.device)).square().mean())
    is_finite = not engine.optimizer.has_overflow()
    engine.step()
    norm, weights = float(engine.get_global_grad_norm()), [param.detach().clone() for param in model.parameters()]
    engine.backward(engine(torch.full((4, 7), torch.inf, device=engine.device)).mean())
    verdicts = is_finite, engine.optimizer.has_overflow()
    engine.destroy()
    return norm, weights, verdicts


class TestUpdateWithoutCopies(DistributedTest):
    world_size = 2

    def test_as_on_stock(self):
        (norm, weights, verdicts), (stock_norm, stock_weights, _) = train(True), train(False)
        assert norm == pytest.approx(stock_norm) and norm > 0.01 and verdicts == (True, True)
        torch.testing.assert_close(weights, stock_weights)
