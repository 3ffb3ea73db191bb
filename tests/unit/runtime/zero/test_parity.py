"""The fixes change no loss, gradient or weight."""

import contextlib
import io

import deepspeed
import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from harness import DistributedTest
from harness.faults import race_prone
from harness.models import WIDTH, Experts, Stack
from harness.training import assert_same, batches, engine_for, forward_backward, make_config, on_stock, train
from harness.variants import FIXED, KEPT_STOCK, UNEVEN, cases, steps_for, variant

# Ranks that share a card gather slowly, so the other ZeRO-3 variants run only in tests/simulated.
ZERO3_ON_GPU = {"plain", "uneven_sizes", "fp16_overflow", "autocast", "non_reentrant", "side_streams", "saved_views"}
ZERO3_ON_GPU |= {"leaf_modules", "optimizer_offload", "parameter_offload", "hpz", "no_overlap"}


def after_the_last_step(engine, batch):
    """Stock ZeRO-3's gathers race the optimizer's writes, and on a GPU they sometimes win."""
    get_accelerator().synchronize()
    return forward_backward(engine, batch)


class TestParity(DistributedTest):
    world_size = [2, 8]

    @pytest.mark.parametrize("stage", [1, 2, 3])
    def test_matches_stock_and_no_overlap(self, stage):
        config, model = make_config(stage), {"hidden": (WIDTH, 7, 5 * WIDTH + 1), "bias": False}
        fixed = train(config, model, expect_fix=True)
        assert_same(fixed, train(on_stock(config, overlap_comm=False), model))
        assert_same(fixed, train(on_stock(config), model, micro_step=after_the_last_step, expect_fix=False))


class TestOwnersOfExperts(DistributedTest):
    world_size = 4  # so that a rank's number among an expert's holders isn't its own

    def test_several_layers_in_one_bucket(self):
        config = make_config(2, {"overlap_comm": False, "reduce_bucket_size": 10**5})
        run = train(config, lambda: Experts(layers=3), 1, expect_fix=True)
        assert_same(run, train(on_stock(config), lambda: Experts(layers=3), 1))


class TestVariants(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize(
        ("name", "stage"), [(name, stage) for name, stage in cases(FIXED) if stage < 3 or name in ZERO3_ON_GPU]
    )
    def test_matches_no_overlap(self, name, stage):
        if get_accelerator().device_name() != "cuda":
            pytest.skip("needs CUDA: on a CPU, tests/simulated runs this case")
        config, model = variant(FIXED, name, stage)
        steps = steps_for(name)
        with race_prone():
            fixed = train(config, model, steps, expect_fix=True)
        assert_same(fixed, train(on_stock(config, overlap_comm=False), {**model, "streams": 0}, steps))

    @pytest.mark.parametrize(("name", "stage"), cases(KEPT_STOCK))
    def test_keeps_stock_and_says_why(self, name, stage):
        config, reason = variant(KEPT_STOCK, name, stage)
        with contextlib.redirect_stdout(io.StringIO()) as log:
            kept = train(config, steps=1, expect_fix=False)
        lines = [line for line in log.getvalue().splitlines() if "zero_overlay" in line]
        assert [reason in line for line in lines] == [True] * (deepspeed.comm.get_rank() == 0)
        assert_same(kept, train(on_stock(config), steps=1))

    @pytest.mark.parametrize(("stage", "in_pieces"), [(1, False), (2, False), (3, False), (3, True)])
    def test_matches_plain_torch(self, stage, in_pieces):
        """A weight that reentrant segments share gets its gradient in pieces, which stock ZeRO-3 can't take."""
        model = {"checkpointing": "reentrant", "tied": [2, 5]} if in_pieces else UNEVEN
        with engine_for(make_config(stage, gradient_accumulation_steps=1, gradient_clipping=0), model) as engine:
            torch.manual_seed(0)
            plain = Stack(**model).to(engine.device)
            optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.5)
            for step, batch in enumerate(batches(3)):
                forward_backward(engine, batch)
                optimizer.zero_grad()
                plain(torch.cat([batches(3, rank=rank)[step] for rank in range(2)])).backward()
                gradients = [safe_get_full_grad(param) for param in engine.module.parameters()]
                torch.testing.assert_close(gradients, [param.grad for param in plain.parameters()])
                engine.step()
                optimizer.step()
            weights = [safe_get_full_fp32_param(param) for param in engine.module.parameters()]
        torch.testing.assert_close(weights, list(plain.parameters()))
