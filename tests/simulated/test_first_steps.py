"""The line that the log gets on an early step."""

import time
from unittest import mock

import pytest
import torch
from harness import DistributedTest
from harness.subject import mechanism
from harness.training import batches, engine_for, forward_backward, local_weights, make_config, on_stock
from simulator import simulate
from simulator.timeline import Event

first_steps, wait_clock = mechanism("diagnostics.first_steps"), mechanism("common.wait_clock")
Cause, Remedy = wait_clock.Cause, first_steps.Remedy


def lines_of(config, steps=8):
    wait_clock._running.clear()  # an earlier test may have left an engine in the middle of its timed step
    with mock.patch.object(first_steps, "report") as report, engine_for(config) as engine:
        for batch in batches(steps * engine.gradient_accumulation_steps(), engine.get_data_types()[0]):
            forward_backward(engine, batch)
            engine.step()
        return [call.args[1] for call in report.call_args_list], engine.global_rank


class TestTheLine(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("stage", [1, 2, 3])
    def test_comes_once_from_rank_0(self, stage):
        with simulate("early"):
            lines, rank = lines_of(make_config(stage))
        assert len(lines) == (rank == 0) and all("waiting on communication. Memory peaked" in line for line in lines)

    def test_waits_until_fp16_stops_overflowing(self):
        assert lines_of(make_config(2, fp16={"enabled": True, "initial_scale_power": 40}))[0] == []

    def test_marks_nothing_while_a_graph_is_captured(self):
        with (
            mock.patch.object(first_steps, "is_capturing", lambda: True),
            mock.patch.object(first_steps, "WaitClock") as clock,
        ):
            assert lines_of(make_config(2))[0] == [] and not clock.called

    @pytest.mark.parametrize("stage", [1, 2])
    def test_a_compiled_step_trains_past_it(self, stage):
        def whole_step(engine, batch):
            forward_backward(engine, batch)
            engine.step()

        def weights(config, prepare):
            with engine_for(config) as engine:
                step = prepare(whole_step)
                for batch in batches(12):
                    step(engine, batch)
                return local_weights(engine)

        try:
            with torch.compiler.set_stance("default"):
                compiled = weights(make_config(stage), torch.compile(backend="eager"))
        finally:
            torch.compiler.reset()
        # The compiler of torch 2.6 changes the optimizer's rounding, on stock too.
        torch.testing.assert_close(compiled, weights(on_stock(make_config(stage)), lambda step: step))

    @pytest.mark.parametrize("stage", [1, 2, 3])
    def test_makes_nothing_wait(self, stage):
        def waits(steps_to_settle):
            with (
                mock.patch.object(first_steps, "_STEPS_TO_SETTLE", steps_to_settle),
                mock.patch.object(mechanism("common.rank_check"), "_finish_the_broadcast"),  # only an early rank does
                mock.patch.object(Event, "synchronize", autospec=True, side_effect=Event.synchronize) as host_waits,
                simulate("late") as device,
            ):
                lines_of(make_config(stage), steps=6)
            return len(device.timeline.operations), device.timeline.device_syncs, host_waits.call_count

        timed, untimed = waits(3), waits(100)
        assert timed == untimed, (timed, untimed)


def test_the_clock_counts_each_wait_once():
    now = [0.0]

    @wait_clock.waits_for(Cause.WEIGHTS)
    def inner():
        now[0] += 1

    @wait_clock.waits_for(Cause.GRADIENTS)
    def outer():
        now[0] += 2
        inner()

    with mock.patch.object(time, "perf_counter", lambda: now[0]), mock.patch.object(wait_clock, "get_accelerator"):
        inner()
        clock = wait_clock.WaitClock()
        inner()
        outer()
        now[0] += 6
        clock.stop()
        outer()
    assert clock.shares() == {Cause.WEIGHTS: 0.1, Cause.GRADIENTS: 0.3, Cause.RANKS: 0}


@pytest.mark.parametrize(
    ("weights", "gradients", "spare", "advice"),
    [
        (0.3, 0.1, 40e9, "most: a budget."),
        (0.1, 0.3, 40e9, "most: overlap."),
        (0.3, 0.1, 1e9, "most: overlap."),
        (0.3, 0.01, 1e9, "No setting would help much."),
    ],
)
def test_the_advice_fits_the_waits_and_the_memory(weights, gradients, spare, advice):
    remedies = [Remedy(Cause.WEIGHTS, "a budget", 16e9), Remedy(Cause.GRADIENTS, "overlap")]
    line = first_steps.describe({Cause.WEIGHTS: weights, Cause.GRADIENTS: gradients}, 20e9, spare, remedies)
    assert line.startswith(f"spent {weights + gradients:.0%} of a step") and line.endswith(advice)
    assert f"peaked at 20 GB, with {spare / 1e9:g} GB spare" in line
