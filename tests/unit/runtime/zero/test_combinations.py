"""What people combine with ZeRO trains to stock's numbers, with late collectives or on the simulator."""

from unittest import mock

import deepspeed
import pytest
import torch
from harness import DistributedTest
from harness.faults import race_prone
from harness.models import Experts, Stack
from harness.training import (
    assert_same,
    batches,
    engine_for,
    fixes_of,
    forward_backward,
    local_weights,
    make_config,
    on_stock,
    train,
)
from harness.variants import BF16, UNEVEN
from harness.wrapped import wrap


def compiled():
    model = Stack(**UNEVEN)
    for block in model.blocks[:3]:
        block.compile(backend="aot_eager")
    return model


def wrap_some(model, *_):
    """In place of TorchAO, which takes a recent GPU."""
    for block in model.blocks[::2]:
        wrap(block.up)


def steps(engine, count, start=0):
    for batch in batches(start + count)[start:]:
        forward_backward(engine, batch)
        engine.step()
    return local_weights(engine)


class TestExpertParallelism(DistributedTest):
    world_size = 4  # so that each expert has a group of two

    def test_matches_no_overlap(self):
        config = make_config(2)
        expected = train(on_stock(config, overlap_comm=False), Experts)
        with race_prone():
            run = train(config, Experts, expect_fix=True)
        assert_same(run, expected)


class TestCombinations(DistributedTest):
    @pytest.mark.parametrize("stage", [1, 2])
    def test_weights_that_fp8_training_wraps(self, stage):
        fp8 = {"torchao": {"fp8": {"enabled": True, "module_name_patterns": ["*"]}}}
        config = make_config(stage, quantization=fp8, **BF16)
        with mock.patch("deepspeed.runtime.quantization.torchao.configure_fp8", side_effect=wrap_some) as wraps:
            expected = train(on_stock(config, overlap_comm=False))
            with race_prone():
                run = train(config, expect_fix=True)
        assert wraps.call_count == 2
        assert_same(run, expected)

    @pytest.mark.parametrize("stage", [2, 3])
    def test_torch_compile(self, stage):
        config = make_config(stage)
        with torch.compiler.set_stance("default"):
            expected = train(on_stock(config, overlap_comm=False), compiled)
            torch.compiler.reset()
            run = train(config, compiled)
        torch.compiler.reset()
        assert_same(run, expected)

    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("saved_by", ["stock", "fixes"])
    def test_checkpoints_go_both_ways(self, stage, saved_by, tmp_path):
        config = make_config(stage)
        stock = on_stock(config, overlap_comm=stage < 3)  # with it, ZeRO-3 races its own update
        first, second = (stock, config) if saved_by == "stock" else (config, stock)
        with engine_for(first, UNEVEN) as engine:
            steps(engine, 2)
            engine.save_checkpoint(tmp_path)
            expected = steps(engine, 2, start=2)
        with engine_for(second, UNEVEN) as engine:
            with torch.no_grad():
                engine(batches(1)[0])
            engine.load_checkpoint(tmp_path)
            assert torch.equal(steps(engine, 2, start=2), expected)

    def test_unmanaged_accumulation(self):
        def weights(config):
            with engine_for(config, UNEVEN) as engine:
                for batch in batches(2):
                    forward_backward(engine, batch)
                    forward_backward(engine, batch * 2)
                    engine.step()
                return local_weights(engine)

        config = make_config(2, managed_gradient_accumulation=False)
        with race_prone():
            actual = weights(config)
        assert torch.equal(actual, weights(on_stock(config, overlap_comm=False)))

    def test_zero3_inference(self):
        with race_prone(), torch.no_grad():
            torch.manual_seed(0)
            module = Stack(**UNEVEN).to(batches(1).device)
            expected = [module(batch) for batch in batches(3)]
            engine, *_ = deepspeed.initialize(model=module, config=make_config(3))
            assert fixes_of(engine) == {"module_hooks"}
            torch.testing.assert_close([engine(batch) for batch in batches(3)], expected)
            engine.destroy()

    def test_zero3_hooks_taken_off_to_generate(self):
        """As TRL does between steps."""

        def micro_step(engine, batch):
            offload = engine.optimizer.parameter_offload
            with deepspeed.zero.GatheredParameters(list(engine.module.parameters())), torch.no_grad():
                for hook in (*offload.forward_hooks, *offload.backward_hooks):
                    hook.remove()
                offload.forward_hooks, offload.backward_hooks = [], []
                score = engine.module(batch)
            offload._register_deepspeed_module(offload.module)
            return forward_backward(engine, batch) + score

        config = make_config(3)
        expected = train(on_stock(config, overlap_comm=False), micro_step=micro_step)
        with race_prone():
            run = train(config, micro_step=micro_step, expect_fix=True)
        assert_same(run, expected)


class TestOneRank(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("stage", [2, 3])
    def test_matches_stock(self, stage):
        config = make_config(stage)
        with race_prone():
            run = train(config, UNEVEN)
        assert_same(run, train(on_stock(config, overlap_comm=False), UNEVEN))
