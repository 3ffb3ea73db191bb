"""ZeRO-3's gradient norm is DeepSpeed's, from fewer kernels."""

from collections import Counter

import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.models import WIDTH
from harness.training import batches, engine_for, forward_backward, make_config
from torch.utils._python_dispatch import TorchDispatchMode

UNEVEN = {"hidden": (1, 7, WIDTH)}  # so that some ranks have only padding of a weight


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def norm(engine, norm_type=2, as_stock=False):
    optimizer = engine.optimizer
    release = optimizer.reducer
    optimizer.reducer = None if as_stock else release
    result = optimizer.get_grad_norm_direct(optimizer.averaged_gradients[0], optimizer.fp16_groups[0], norm_type)
    optimizer.reducer = release
    return result


def take_gradients(engine):
    forward_backward(engine, batches(1, engine.get_data_types()[0])[0])


def config(**more):
    return make_config(3, gradient_accumulation_steps=1, **more)


class TestOnFourRanks(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize("bf16", [False, True])
    def test_is_stocks_within_fp64_rounding(self, bf16):
        with engine_for(config(bf16={"enabled": bf16}), UNEVEN) as engine:
            take_gradients(engine)
            with Operations() as operations:
                ours = norm(engine)
            assert ours > 0 and operations.counts["linalg_vector_norm"] == 1
            torch.testing.assert_close(ours, norm(engine, as_stock=True), rtol=1e-14, atol=0)

    def test_another_norm_is_left_to_deepspeed(self):
        with engine_for(config(), UNEVEN) as engine:
            take_gradients(engine)
            assert norm(engine, 3) == norm(engine, 3, as_stock=True)

    @pytest.mark.parametrize("value", ["inf", "nan"])
    def test_all_ranks_see_that_it_is_not_finite(self, value):
        with engine_for(config(), UNEVEN) as engine:
            take_gradients(engine)
            if dist.get_rank() == 3:
                engine.optimizer.averaged_gradients[0][-1][0] = float(value)
            torch.testing.assert_close(norm(engine), norm(engine, as_stock=True), equal_nan=True)
            assert not norm(engine) >= 0

    def test_a_later_model_parallel_rank_counts_only_its_own_weights(self):
        with engine_for(config(), UNEVEN) as engine:
            take_gradients(engine)
            whole = norm(engine)
            engine.optimizer.model_parallel_rank = 1
            engine.optimizer.fp16_groups[0][-1].model_parallel = True
            assert 0 < norm(engine) == norm(engine, as_stock=True) < whole


class TestOnTwoRanks(DistributedTest):
    world_size = 2

    def test_has_stocks_bits(self):
        with engine_for(config(), UNEVEN) as engine:
            for _ in range(8):
                take_gradients(engine)
                assert norm(engine) == norm(engine, as_stock=True)
                engine.step()
