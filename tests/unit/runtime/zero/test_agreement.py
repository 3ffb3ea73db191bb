"""Ranks that would make different collectives stop at the start, with a message that names them."""

import contextlib
import os
import time
import uuid
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.faults import race_prone
from harness.lifetimes import initialize, pipeline
from harness.subject import mechanism
from harness.training import LAYER, assert_same, make_config, train


@contextlib.contextmanager
def fresh_job(stock_ranks=()):
    """As in new processes, where nobody has signed in. `stock_ranks` run with the fixes switched off."""
    agreement, name = mechanism("common.rank_check"), [uuid.uuid4().hex]
    torch.distributed.broadcast_object_list(name, src=0)
    world, store, rank = agreement._default_group()
    place = world, torch.distributed.PrefixStore(name[0], store), rank
    with (
        mock.patch.multiple(agreement, _default_group=lambda: place, _members={}, GRACE_SECONDS=2),
        mock.patch.dict(os.environ, DS_OVERLAY="0" if dist.get_rank() in stock_ranks else "1"),
    ):
        yield


def refusal(config):
    """This rank's error, or None if it would go on until the launcher ends it."""
    try:
        initialize(config).destroy()
    except RuntimeError as error:
        return str(error)


class TestAgreement(DistributedTest):
    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("stock_rank", [0, 1])
    def test_a_rank_without_the_fixes(self, stage, stock_rank):
        with fresh_job([stock_rank]), race_prone():
            error = refusal(make_config(stage))
        if dist.get_rank() == stock_rank:
            assert error is None
        else:
            assert f"missing, switched off or out of date on rank {stock_rank}," in error

    @pytest.mark.parametrize(("stage", "fix"), [(2, "reduce_ring"), (3, "event_release")])
    def test_a_fix_switched_off_in_one_config(self, stage, fix):
        with race_prone():
            error = refusal(make_config(stage, overlay={fix: dist.get_rank() == 0}))
        if dist.get_rank() == 0:
            assert f"rank 0: {fix}" in error and "rank 1: stock collectives" in error

    def test_different_prefetch(self):
        error = refusal(make_config(3, overlay={"prefetch_budget": 4096 * (1 + dist.get_rank())}))
        assert "rank 0: event_release (prefetch_bytes=4096," in error
        assert "rank 1: event_release (prefetch_bytes=8192," in error

    def test_different_buckets(self):
        with race_prone():
            error = refusal(make_config(2, {"reduce_bucket_size": LAYER * (1 + dist.get_rank())}))
        assert f"rank 1: reduce_ring (bucket_size={2 * LAYER}," in error

    def test_different_protocols(self):
        with mock.patch.object(mechanism("common.rank_check"), "PROTOCOL", dist.get_rank()):
            error = refusal(make_config(3))
        assert "of protocol 0\n  rank 1: " in error and "of protocol 1" in error

    @pytest.mark.parametrize("stage", [2, 3])
    def test_budgets_that_shape_no_collective_may_differ(self, stage):
        with race_prone():
            run = train(make_config(stage, overlay={"reduce_budget": 10**6 * dist.get_rank()}), expect_fix=True)
        assert_same(run, train(make_config(stage)))

    def test_terms_from_an_earlier_process_group_are_not_read(self):
        """torchrun's store outlives a process group."""
        agreement = mechanism("common.rank_check")
        real = agreement._join

        def late_on_one_rank(*args):
            time.sleep(dist.get_rank())
            return real(*args)

        with fresh_job():
            for budget in (4096, 8192):
                with mock.patch.multiple(agreement, _members={}, _join=late_on_one_rank):
                    assert refusal(make_config(3, overlay={"prefetch_budget": budget})) is None

    def test_a_stock_rank_is_welcome_where_the_collectives_are_stock(self):
        config = make_config(2, overlay={"reduce_ring": False})
        with fresh_job([1]):
            run = train(config)
        assert_same(run, train(config))


class TestManyRanks(DistributedTest):
    world_size = 4
    device = "cpu"

    def test_all_that_differ_are_named(self):
        with fresh_job([0, 2, 3]):
            error = refusal(make_config(3))
        assert dist.get_rank() != 1 or "on ranks 0, 2-3," in error

    def test_a_rank_that_comes_after_the_check_gets_the_same_verdict(self):
        with fresh_job():
            time.sleep(3 * (dist.get_rank() == 3))
            assert not mechanism("common.rank_check").every_rank_has_the_fixes()

    def test_pipeline_groups_are_not_reused_beside_a_stock_rank(self):
        with fresh_job([3]):
            first, second = (pipeline(make_config(0)) for _ in range(2))
        assert first.grid.get_pipe_parallel_group() is not second.grid.get_pipe_parallel_group()
