"""What a ZeRO-1/2 step sends."""

import contextlib
import io
from unittest import mock

import deepspeed.comm as dist
import pytest
from harness import DistributedTest
from harness.models import WIDTH
from harness.subject import mechanism
from harness.training import (
    LAYER,
    assert_same,
    batches,
    engine_for,
    forward_backward,
    make_config,
    on_stock,
    train,
)
from harness.twists import twisted
from simulator import simulate

MODEL = {"hidden": (WIDTH,) * 4, "bias": False}
NUMEL = 8 * LAYER


def gradient_elements_sent(config):
    """In one step, by `reduce` and by `all_reduce`."""
    backend = dist.comm.cdb
    with (
        engine_for(config, MODEL) as engine,
        mock.patch.object(backend, "reduce", wraps=backend.reduce) as reduce,
        mock.patch.object(backend, "all_reduce", wraps=backend.all_reduce) as all_reduce,
    ):
        for batch in batches(2):
            forward_backward(engine, batch)
            engine.step()
    sizes = [[call.kwargs["tensor"] for call in reduce.mock_calls], [call.args[0] for call in all_reduce.mock_calls]]
    return tuple(
        sum(tensor.numel() for tensor in tensors if tensor.numel() > 4 and tensor.is_floating_point())
        for tensors in sizes
    )


class TestOwners(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("streams", [True, False])
    @pytest.mark.parametrize("overlap", [True, False, None])
    @pytest.mark.parametrize(("stage", "times"), [(1, 1), (2, 2)])
    def test_each_gradient_goes_to_its_owner_alone(self, stage, times, overlap, streams):
        config = make_config(stage, {"overlap_comm": overlap, "reduce_bucket_size": 3 * LAYER})
        with simulate() if streams else contextlib.nullcontext():
            assert gradient_elements_sent(config) == (times * NUMEL, 0)
        assert gradient_elements_sent(on_stock(config)) == (0, times * NUMEL)

    def test_a_bucket_whose_owners_arent_worth_a_call_each_is_all_reduced(self):
        config = make_config(2, {"reduce_bucket_size": 6 * LAYER})  # four weights of one owner, and two of the other
        with mock.patch.object(mechanism("zero12.buckets"), "latency_bytes", lambda _: 2 * 4 * LAYER):
            assert gradient_elements_sent(config) == (2 * 8 * LAYER, 0)
        with mock.patch.object(mechanism("zero12.buckets"), "latency_bytes", lambda _: 2 * 4 * LAYER + 1):
            assert gradient_elements_sent(config) == (2 * 6 * LAYER, 2 * 2 * LAYER)  # even one owner may not be
        with mock.patch.object(mechanism("zero12.buckets"), "latency_bytes", lambda _: 3 * 4 * LAYER + 1):
            assert gradient_elements_sent(config) == (0, 2 * 8 * LAYER)
            assert_same(train(config, MODEL), train(on_stock(config), MODEL))

    @pytest.mark.parametrize(
        ("stage", "overlap", "overlaps"), [(2, None, True), (2, "auto", True), (2, False, False), (1, None, True)]
    )
    def test_overlap_is_on_unless_refused_or_unsafe(self, stage, overlap, overlaps):
        config = make_config(stage, {"overlap_comm": overlap})
        with simulate(), contextlib.redirect_stdout(io.StringIO()) as log, engine_for(config):
            pass
        assert ("in flight" in log.getvalue()) == (overlaps and dist.get_rank() == 0)
        assert ("true would run" in log.getvalue()) == (not overlaps and dist.get_rank() == 0)

    def test_with_overlap_unset_hooks_see_what_they_would_on_stock(self):
        config, twists = make_config(2, {"overlap_comm": None}), twisted({"module_hook_clips": range(4)})
        with simulate():
            run = train(config, {"bias": False}, micro_step=twists)
        assert_same(run, train(on_stock(config), {"bias": False}, micro_step=twists))
