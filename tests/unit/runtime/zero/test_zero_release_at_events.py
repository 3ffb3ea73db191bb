# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-3 gathers a bounded way ahead, releases each weight after its use, and trains to the same bits."""

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from unit.common import DistributedTest

WIDTH, LAYERS = 16, 12


class Deep(torch.nn.Module):
    def __init__(self, checkpointing=False, skipped=None):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(LAYERS))
        self.checkpointing, self.skipped, self.most_gathered = checkpointing, skipped, 0

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            if index != self.skipped:
                x = x + torch.tanh(checkpoint(layer, x, use_reentrant=False) if self.checkpointing else layer(x))
            gathered = sum(
                other.ds_status.name != "NOT_AVAILABLE" for other in self.parameters() if hasattr(other, "ds_id")
            )
            self.most_gathered = max(self.most_gathered, gathered)
        return x.square().mean()


def train(model, has_fix):
    zero = {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": WIDTH**2, "overlap_comm": has_fix}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": 3, "stage3_max_reuse_distance": 8 * WIDTH**2, **zero},
        "zero_overlay": {"event_release": has_fix},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
    for batch in batches(dist.get_rank()).to(engine.device):
        engine.backward(engine(batch))
        engine.step()
    weights = [deepspeed.utils.safe_get_full_fp32_param(param).cpu() for param in model.parameters()]
    engine.destroy()
    return weights


def batches(rank):
    return torch.randn(4, 4, WIDTH, generator=torch.Generator().manual_seed(rank))


def seeded(**options):
    torch.manual_seed(0)
    return Deep(**options)


class TestReleaseAtEvents(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("checkpointing", [False, True])
    def test_same_bits_with_fewer_weights_gathered(self, checkpointing):
        ours, stock = seeded(checkpointing=checkpointing), seeded(checkpointing=checkpointing)
        assert all(map(torch.equal, train(ours, True), train(stock, False)))
        assert ours.most_gathered <= 2 < stock.most_gathered

    def test_ranks_that_skip_different_layers(self):
        plain = seeded()
        optimizer = torch.optim.SGD(plain.parameters(), 0.1)
        for pair in zip(batches(0), batches(1), strict=True):
            for rank, batch in enumerate(pair):
                plain.skipped = 3 + rank
                (plain(batch) / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(train(seeded(skipped=3 + dist.get_rank()), True), list(plain.parameters()))
