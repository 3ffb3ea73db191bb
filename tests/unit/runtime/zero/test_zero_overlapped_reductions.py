# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-1/2 reduces each gradient to its owner under backward, and gets the bits that it gets with no overlap."""

import contextlib
from unittest import mock

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from deepspeed.accelerator import get_accelerator

from unit.common import DistributedTest

WIDTH = 32
STOCK = {"zero_overlay": {"reduce_ring": False}}


def stall():
    if get_accelerator().device_name() == "cuda":
        torch.cuda._sleep(30_000_000)  # only CUDA can hold up a stream #ignore-cuda


@contextlib.contextmanager
def late_reductions():
    """Yields the sizes of the calls. A mock would keep their tensors, and so hide a reuse of that memory."""
    sizes, real = [], dist.reduce

    def reduce(tensor, *args, **kwargs):
        sizes.append(tensor.numel())
        stall()
        return real(tensor, *args, **kwargs)

    with mock.patch.object(dist, "reduce", reduce):
        yield sizes


class Deep(torch.nn.Sequential):
    def __init__(self):
        super().__init__(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(12)))
        self.skipped = None

    def forward(self, x):
        for index, layer in enumerate(self):
            x = x if index == self.skipped else x + torch.tanh(layer(x))
        return x


class StallsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        stall()
        return gradient.clone()


class TwoStreams(torch.nn.Module):
    """One bucket has both gradients. The side stream's is late, and the main stream's completes the bucket."""

    def __init__(self, stream=None):
        super().__init__()
        self.early, self.late = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.stream = stream or get_accelerator().Stream()

    def forward(self, x):
        main, early = get_accelerator().current_stream(), self.early(x)
        self.stream.wait_stream(main)
        with get_accelerator().stream(self.stream):
            late = StallsInBackward.apply(self.late(x))
        main.wait_stream(self.stream)
        late.record_stream(main)
        return early + late


def train(build, stage, overlap, bucket=2 * WIDTH * WIDTH, steps=3, **config):
    torch.manual_seed(0)
    model = build()
    config |= {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": stage, "overlap_comm": overlap, "reduce_bucket_size": bucket},
        "zero_allow_untested_optimizer": True,
        "timers": {"throughput": {"enabled": False}},  # its device-wide waits would hide a race
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
    torch.manual_seed(dist.get_rank())
    for batch in torch.randn(steps, 4, WIDTH).to(engine.device):
        engine.backward(engine(batch).square().mean())
        engine.step()
    weights = torch.cat([param.detach().flatten() for param in model.parameters()])
    engine.destroy()
    return weights


@pytest.mark.parametrize("stage", [1, 2])
class TestOverlappedReductions(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("overlap", [True, False])
    def test_overlap_comm_changes_no_bit(self, stage, overlap):
        assert torch.equal(train(Deep, stage, overlap), train(Deep, stage, False, **STOCK))

    def test_each_gradient_is_sent_once_to_its_owner(self, stage):
        with mock.patch.object(dist, "reduce", wraps=dist.reduce) as calls:
            weights = train(Deep, stage, True, steps=1)
        assert sum(call.args[0].numel() for call in calls.mock_calls) == weights.numel()

    def test_a_rank_may_skip_a_layer(self, stage):
        def build():
            model = Deep()
            model.skipped = 3 + dist.get_rank()
            return model

        assert torch.equal(train(build, stage, True), train(build, stage, False, bucket=10**6))

    def test_backward_overwrites_no_bucket_that_is_being_reduced(self, stage):
        """See #5606."""
        if get_accelerator().device_name() != "cuda":
            pytest.skip("needs streams")
        with late_reductions() as sizes:
            weights = train(Deep, stage, True, zero_overlay={"reduce_budget": "1GB"})
        assert sizes and torch.equal(weights, train(Deep, stage, False, **STOCK))

    def test_a_bucket_waits_for_every_stream_that_fills_it(self, stage):
        """See #8061."""
        if get_accelerator().device_name() != "cuda":
            pytest.skip("needs streams")
        weights = train(TwoStreams, stage, True, bucket=10**6)
        expected = train(lambda: TwoStreams(get_accelerator().current_stream()), stage, False, bucket=10**6, **STOCK)
        assert torch.equal(weights, expected)
