"""The line that the log gets on an early step."""

import gc
import json
import re
import time
from unittest import mock

import pytest
import torch
from harness import DistributedTest
from harness.models import WIDTH, Stack
from harness.subject import mechanism
from harness.traffic import traffic
from harness.training import SMALL_MODEL, batches, engine_for, forward_backward, local_weights, make_config, on_stock
from simulator import simulate
from simulator.timeline import Event

first_steps, wait_clock = mechanism("diagnostics.first_steps"), mechanism("common.wait_clock")
Cause, Remedy = wait_clock.Cause, first_steps.Remedy


def lines_of(config, steps=8, model=None, micro_step=forward_backward):
    with mock.patch.object(first_steps, "report") as report, engine_for(config, model) as engine:
        for batch in batches(steps * engine.gradient_accumulation_steps(), engine.get_data_types()[0]):
            micro_step(engine, batch)
            engine.step()
        return [call.args[1] for call in report.call_args_list], engine.global_rank


class TestTheLine(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("stage", [1, 2, 3])
    def test_comes_once_from_rank_0(self, stage):
        with simulate("early"):
            lines, rank = lines_of(make_config(stage))
        assert len(lines) == (rank == 0) and all("waiting on communication" in line for line in lines)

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
            with torch.compiler.set_stance("default"), torch._dynamo.config.patch(cache_size_limit=2):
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


class TestWhatWasWaitedFor(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize(
        ("late_in_each_micro_batch", "words"),
        [((1, 1), "for rank 1, which was late"), ((0, 0), "for rank 0, which was late"), ((0, 1), "late in turn")],
    )
    @pytest.mark.parametrize("stage", [2, 3])
    def test_a_late_rank_is_named(self, stage, late_in_each_micro_batch, words):
        def micro_step(engine, batch):
            loss = engine(batch)
            time.sleep(
                0.4
                * (engine.global_steps == 3 and engine.global_rank == late_in_each_micro_batch[engine.micro_steps % 2])
            )
            engine.backward(loss)

        lines, rank = lines_of(make_config(stage), 7, {"hidden": (WIDTH,)}, micro_step)
        assert [words in line for line in lines] == [True] * (rank == 0), lines

    def test_the_monitor_hears_at_every_steps_per_print(self, tmp_path):
        monitor = {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}
        config = make_config(3, overlay={"memory_budget": "1GB"}, steps_per_print=3, csv_monitor=monitor)
        gc.collect()
        with simulate("early"):
            _, rank = lines_of(config, steps=7)
        for name in ["waited_percent", "peak_gb", "budget_weights_gb", "budget_activations_gb"] * (rank == 0):
            (path,) = tmp_path.glob(f"job/*{name}.csv")
            _, *rows = (line.split(",") for line in path.read_text().splitlines())
            assert [samples for samples, _ in rows] == ["48", "96"]
            assert float(rows[1][1]) > 0 or name in ("waited_percent", "budget_activations_gb")


class Checkpointed(Stack):
    def __init__(self):
        super().__init__(checkpointing="non_reentrant")
        self.gradient_checkpointing = True


def advice_and_work(config, cause, model):
    """The advice for a step that has waited for `cause`, and what the job's last step did."""
    real, advice = first_steps.describe, [None]
    shares = dict.fromkeys(Cause, 0.0) | ({cause: 0.5} if cause else {})
    gc.collect()
    with (
        mock.patch.object(first_steps, "describe", lambda _, __, *others: real(shares, None, *others)),
        mock.patch.object(first_steps, "report", lambda _, line: advice.append(line.partition("help most: ")[2][:-1])),
        simulate("early") as device,
        traffic() as sent,
        engine_for(config, model) as engine,
    ):
        for index, batch in enumerate(batches(8 * (count := engine.gradient_accumulation_steps()))):
            if index == 7 * count:
                sent(), device.timeline.operations.clear()
            forward_backward(engine, batch)
            engine.step()
        last, names = sent(), [operation.name for operation in device.timeline.operations]
        on_compute = [op for op in device.timeline.operations if op.stream is device.timeline.default]
    work = {
        "gathered": last.gathered,
        "reduced": last.reduced,
        "recomputed": names.count("tanh"),
        "reductions_on_compute": sum("reduce_scatter" in operation.name for operation in on_compute),
        "blocking": getattr(engine.optimizer.reducer, "_deferred", None) is None,
    }
    torch.distributed.broadcast_object_list(advice := advice[-1:], src=0)
    return advice[0], work


def followed(config, advice):
    change = json.loads(f"{{{re.split(', (?=[a-z])', advice)[0]}}}")
    section = "zero_overlay" if "zero_overlay" in change else "zero_optimization"
    return config | {section: config[section] | change.get("zero_overlay", change)}


ONCE = {"gradient_accumulation_steps": 1}
ADVICE = {  # the job, what it has waited for, the advice, and what following that lessens
    "a_budget_for_weights": (make_config(3), "WEIGHTS", "memory_budget", "gathered"),
    "a_larger_budget": (make_config(3, overlay={"memory_budget": 0}), "WEIGHTS", "memory_budget", "gathered"),
    "a_budget_for_activations": (make_config(2, **ONCE), None, "memory_budget", "recomputed"),
    "overlap_at_stage_3": (
        make_config(3, {"overlap_comm": False}),
        "GRADIENTS",
        "overlap_comm",
        "reductions_on_compute",
    ),
    "overlap_at_stage_2": (make_config(2, {"overlap_comm": False}, **ONCE), "GRADIENTS", "overlap_comm", "blocking"),
    "stage_1": (make_config(2), "GRADIENTS", '"stage": 1', "reduced"),
}


class TestAdvice(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("name", ADVICE)
    def test_following_it_lessens_the_work_and_ends_the_advice(self, name):
        config, cause, setting, lessened = ADVICE[name]
        cause, model = cause and Cause[cause], {"hidden": (WIDTH,) * 4} if cause else Checkpointed
        advice, before = advice_and_work(config, cause, model)
        assert setting in advice
        again, after = advice_and_work(followed(config, advice), cause, model)
        assert after[lessened] < before[lessened] and not again

    @pytest.mark.parametrize(
        "config",
        [
            make_config(3, overlay={"memory_budget": "1GB"}),
            make_config(3, SMALL_MODEL, **ONCE),
            make_config(3, {"stage3_param_persistence_threshold": 10**6}),
        ],
        ids=["everything_fits", "gathered_once", "all_persistent"],
    )
    def test_no_budget_is_advised_that_would_change_nothing(self, config):
        assert advice_and_work(config, Cause.WEIGHTS, {"hidden": (WIDTH,) * 2})[0] == ""


def test_waiting_for_a_late_rank_gets_no_advice():
    blame = mechanism("diagnostics.late_ranks").blame({0: [0.4, 0.4], 1: [0.4, 0.4], 2: [0.0, 0.01]})
    line = first_steps.describe({Cause.WEIGHTS: 0.8}, blame, 0, 0, [Remedy(Cause.WEIGHTS, "a budget")])
    assert "54% of a step waiting on communication: 1% for the link, and 53% for rank 2, which was late" in line
    assert line.endswith("No setting would help much.")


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
    line = first_steps.describe({Cause.WEIGHTS: weights, Cause.GRADIENTS: gradients}, None, 20e9, spare, remedies)
    assert line.startswith(f"spent {weights + gradients:.0%} of a step") and line.endswith(advice)
    assert f"peaked at 20 GB, with {spare / 1e9:g} GB spare" in line


def test_one_rank_waits_for_no_link_and_no_other_rank():
    with mock.patch.object(first_steps, "dist", mock.Mock(get_world_size=lambda: 1)):
        assert "20% of a step waiting on communication with the host." in first_steps.describe(
            {Cause.WEIGHTS: 0.2}, None, 0, 0, []
        )
