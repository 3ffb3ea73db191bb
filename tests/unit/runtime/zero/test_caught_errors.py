"""ZeRO-3 scripts that catch an error from a forward, maybe on one rank alone, and go on."""

import contextlib
import datetime
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed import comm as dist
from deepspeed.runtime.zero.partition_parameters import Init
from harness import DistributedTest
from harness.faults import race_prone
from harness.models import Stack
from harness.traffic import traffic
from harness.training import LAYER, assert_same, forward_backward, make_config, on_any_rank, on_stock, train

HPZ = {"zero_hpz_partition_size": 2, "stage3_max_reuse_distance": 0}


class Tripping(Stack):
    """Calls `trip` with the number of each block that it has run, of which the last is followed only by the loss."""

    trip = staticmethod(lambda _: None)

    def forward(self, x):
        for number, block in enumerate(self.blocks):
            x = block(x)
            self.trip(number)
        return x.square().mean()


def fails(engine, batch, after_block):
    def trip(number):
        if number == after_block:
            raise torch.OutOfMemoryError

    with mock.patch.object(engine.module, "trip", trip), contextlib.suppress(torch.OutOfMemoryError):
        engine(batch)
        return False
    return True


class TestSkippedBatches(DistributedTest):
    @pytest.mark.parametrize(
        ("micro_batch", "blocks", "trains"),
        [
            pytest.param(0, [None, 5], True, id="first_pass"),
            pytest.param(4, [None, 5], True, id="in_the_loss"),
            pytest.param(4, [None, 4], True, id="the_rest_is_prefetched"),
            pytest.param(4, [4, 5], True, id="at_different_points"),
            pytest.param(4, [None, 5], False, id="evaluation"),
        ],
    )
    def test_the_ranks_vote_after_a_forward_has_raised(self, micro_batch, blocks, trains):
        def micro_step(engine, batch):
            if engine.micro_steps == micro_batch:
                with torch.set_grad_enabled(trains):
                    assert on_any_rank(fails(engine, batch, blocks[dist.get_rank() % 2]))
            return forward_backward(engine, batch)

        config = make_config(3, {"stage3_prefetch_bucket_size": 32 * LAYER})
        with race_prone():
            run = train(config, Tripping, 4, micro_step, expect_fix=True)
        assert_same(run, train(on_stock(config, overlap_comm=False), Tripping, 4))

    @pytest.mark.parametrize("zero", [{}, {"zero_hpz_partition_size": 2}], ids=["plain", "hpz"])
    def test_weights_that_stock_keeps_can_be_read_after_the_vote(self, zero):
        def micro_step(engine, batch):
            if engine.micro_steps == 5:
                assert on_any_rank(fails(engine, batch, 5 if dist.get_rank() == 1 else None))
                norms.append(engine.module.blocks[3].down.weight.norm().item())
            return forward_backward(engine, batch)

        norms, config = [], make_config(3, {**zero, "stage3_max_reuse_distance": 10 * LAYER})
        run = train(config, Tripping, 4, micro_step, expect_fix=True)
        assert_same(run, train(on_stock(config, overlap_comm=False), Tripping, 4, micro_step))
        assert norms[0] == norms[1] > 0

    def test_a_forward_that_raises_early_gathers_no_more(self):
        """Memory may be full, so that one rank gets further than another."""

        def trip(number):
            if number == 1:
                sent()
                raise torch.OutOfMemoryError

        def micro_step(engine, batch):
            if engine.micro_steps == 4:
                with mock.patch.object(engine.module, "trip", trip), pytest.raises(torch.OutOfMemoryError):
                    engine(batch)
                assert not sent().gathers
            return forward_backward(engine, batch)

        config = make_config(3)
        with traffic() as sent:
            run = train(config, Tripping, 3, micro_step)
        assert sent().gathers
        assert_same(run, train(on_stock(config, overlap_comm=False), Tripping, 3))

    def test_an_error_shows_while_the_others_wait_in_the_model(self):
        models_own = torch.distributed.new_group(backend="gloo", timeout=datetime.timedelta(seconds=20))

        def trip(number):
            if number == 5:
                if dist.get_rank() == 1:
                    raise ValueError("a bad label")
                torch.distributed.barrier(models_own)

        def micro_step(engine, batch):
            if engine.micro_steps == 2:
                with mock.patch.object(engine.module, "trip", trip):
                    try:
                        engine(batch)
                    except ValueError:
                        torch.distributed.barrier(models_own)
            return forward_backward(engine, batch)

        config = make_config(3)
        assert_same(train(config, Tripping, 2, micro_step), train(on_stock(config, overlap_comm=False), Tripping))


class TestCollectivesOfTheModel(DistributedTest):
    @pytest.mark.parametrize("block", [4, 5])
    def test_a_rank_that_raises_before_one_makes_it_in_its_handler(self, block):
        def micro_step(engine, batch):
            def trip(number):
                if number == block and failing:
                    raise failing.pop()
                if number == block:
                    on_any_rank(False)

            failing = [torch.OutOfMemoryError] * ((engine.micro_steps, dist.get_rank()) == (4, 1))
            with mock.patch.object(engine.module, "trip", trip):
                try:
                    return forward_backward(engine, batch)
                except torch.OutOfMemoryError:
                    on_any_rank(True)
            return forward_backward(engine, batch)

        config = make_config(3, {"stage3_prefetch_bucket_size": 32 * LAYER})
        assert_same(train(config, Tripping, 3, micro_step), train(on_stock(config, overlap_comm=False), Tripping, 3))


class TestHpz(DistributedTest):
    @pytest.mark.parametrize("loads", [False, True], ids=["save", "load"])
    def test_a_checkpoint_after_a_forward_has_raised(self, tmp_path, loads):
        def micro_step(engine, batch):
            if engine.micro_steps == 4:
                engine.save_checkpoint(tmp_path, "before")
            if engine.micro_steps == 7:
                assert fails(engine, batch, after_block=1)
                engine.load_checkpoint(tmp_path, "before") if loads else engine.save_checkpoint(tmp_path, "after")
            return forward_backward(engine, batch)

        config = make_config(3, HPZ)
        expected = train(on_stock(config, overlap_comm=False), Tripping, 5, micro_step)
        assert_same(train(config, Tripping, 5, micro_step, expect_fix=True), expected)

    @pytest.mark.parametrize("ranks", [[1], [0, 1]], ids=["one_rank", "both"])
    def test_a_secondary_shard_that_does_not_fit(self, ranks):
        def cut(init, param, **options):
            if full and param is full[0] and param.ds_secondary_tensor is None:
                full.clear()
                raise torch.OutOfMemoryError
            real(init, param, **options)

        def micro_step(engine, batch):
            if engine.micro_steps == 4 and dist.get_rank() in ranks:
                full.append(engine.module.blocks[1].up.weight)
            loss = forward_backward(engine, batch)
            with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
                assert not full
            return loss

        real, full, config = Init._partition_param_sec, [], make_config(3, HPZ)
        with race_prone(), mock.patch.object(Init, "_partition_param_sec", cut):
            run = train(config, None, 3, micro_step, expect_fix=True)
        assert_same(run, train(on_stock(config, overlap_comm=False), None, 3))
