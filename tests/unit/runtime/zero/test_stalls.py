"""A job that stalls is told where each rank is, and goes on if the slow rank comes."""

import contextlib
import time
from unittest import mock

import deepspeed
import deepspeed.comm as dist
import pytest
from harness import DistributedTest
from harness.subject import mechanism
from harness.training import assert_same, forward_backward, make_config, train

STALL_SECONDS = 1.2
REPORTED = "test_stalls/reported"


@contextlib.contextmanager
def reports_of_all_ranks():
    """Yields a list that has them at the end, and a function that waits for one, as a slow rank would for a disk."""
    watch, store = mechanism("diagnostics.stall_watch"), mechanism("common.rank_check").rendezvous_store()
    reports = []

    def be_slow():
        deadline = time.monotonic() + 20
        while not store.compare_set(REPORTED, "", "") and time.monotonic() < deadline:
            time.sleep(0.05)

    watch._stop()
    store.set(REPORTED, "")
    dist.barrier()
    with (
        mock.patch.object(watch, "STALL_SECONDS", STALL_SECONDS),
        mock.patch.object(watch, "logger", mock.Mock(warning=lambda text: store.append(REPORTED, f"{text}\0"))),
    ):
        yield reports, be_slow
        watch._stop()
    dist.barrier()
    reports += store.get(REPORTED).decode().split("\0")[:-1]
    dist.barrier()


class TestStalls(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize(
        ("stage", "waits_in"), [(2, "the backward of micro-batch 4"), (3, "the forward of micro-batch 4")]
    )
    def test_a_slow_rank_is_reported_and_not_aborted(self, stage, waits_in):
        def micro_step(engine, batch):
            if engine.micro_steps == 3 and dist.get_rank() == 1:
                be_slow()
            return forward_backward(engine, batch)

        expected = train(make_config(stage))
        with reports_of_all_ranks() as (reports, be_slow):
            assert_same(train(make_config(stage), micro_step=micro_step), expected)
        (report,) = reports
        assert f"rank 0: in {waits_in}" in report or deepspeed.get_accelerator().device_name() == "cuda"
        assert "rank 1: between passes, after micro-batch 3\n" in report
        assert "If a rank is only slow" in report and "as many batches" in report

    @pytest.mark.parametrize("direction", ["forward", "backward"])
    def test_the_report_names_the_modules(self, direction):
        def micro_step(engine, batch):
            module = engine.module.blocks[2].up
            if dist.get_rank() == 0 or engine.micro_steps:  # in the first pass ranks meet at every module
                return forward_backward(engine, batch)
            slow_in_backward = lambda x: mark(type(module).forward(module, x), be_slow)  # noqa: E731
            slow_in_forward = lambda x: be_slow() or type(module).forward(module, x)  # noqa: E731
            with mock.patch.object(module, "forward", slow_in_forward if direction == "forward" else slow_in_backward):
                return forward_backward(engine, batch)

        mark = mechanism("common.backward_marks").mark
        with reports_of_all_ranks() as (reports, be_slow):
            train(make_config(3), micro_step=micro_step)
        (report,) = reports
        if direction == "forward":
            assert "rank 0: in the forward of micro-batch 1, in blocks.2.down" in report
            assert "rank 1: in the forward of micro-batch 1, in blocks.2.up" in report
        else:
            assert "rank 0: in the backward of micro-batch 1, in blocks.2.up" in report

    def test_a_rank_that_waits_in_the_scripts_own_collective_is_reported(self):
        def micro_step(engine, batch):
            if engine.micro_steps == 3:
                be_slow() if dist.get_rank() else None
                dist.all_reduce(total := batch.sum())
                total.item()  # under NCCL the host waits only here
            return forward_backward(engine, batch)

        with reports_of_all_ranks() as (reports, be_slow):
            train(make_config(2), micro_step=micro_step)
        assert "rank 0: between passes, after micro-batch 3, and has begun more collectives" in reports[0]

    def test_ranks_that_all_do_something_else_are_left_alone(self):
        def micro_step(engine, batch):
            time.sleep(2 * STALL_SECONDS * (engine.micro_steps == 3))
            return forward_backward(engine, batch)

        with reports_of_all_ranks() as (reports, _):
            train(make_config(3), micro_step=micro_step)
        assert not reports
