"""Constructed traces, with answers worked out by hand."""

import pytest
from harness.constructed import COMPUTE_STREAM, Timeline, stalled


@pytest.fixture
def summary(report, tmp_path):
    def run(*timelines):
        paths = [timeline.write(tmp_path / f"{index}.json") for index, timeline in enumerate(timelines)]
        return report(*paths, "--json")["time"]

    return run


def assert_forecast(summary, measured, reachable, per="step"):
    assert summary["forecast"] == pytest.approx({"per": per, "ms": measured, "reachable_ms": reachable})


def test_the_table(summary):
    assert summary(stalled().norm(235, 238).update(238, 240))["ms"] == pytest.approx(
        {"elapsed": 240, "compute": 202, "collective": 63, "overlap": 25}
        | {"exposed": 38, "backward_stalls": 30, "final_flush": 5, "other_exposed": 3}
    )


def test_the_forecast_drops_the_stall_and_keeps_the_flush(summary):
    assert_forecast(summary(stalled().norm(235, 238).update(238, 240)), 240, 210)


def test_the_next_micro_batch_hides_a_flush(summary):
    result = summary(stalled(stalled(), 235).update(470, 472))
    assert (result["micro_batches"], result["ms"]["backward_stalls"]) == (2, pytest.approx(30))
    assert_forecast(result, 472, 472 - 30 - 5 - 30)


def test_an_update_does_not(summary):
    assert_forecast(summary(stalled(stalled().update(235, 240), 240).update(475, 480)), 240, 210)


def test_part_of_a_step_is_not_called_a_step(summary):
    assert_forecast(summary(stalled(stalled(), 235)), 235, (470 - 30 - 5 - 30) / 2, "micro-batch")


def test_the_update_waits_for_gradients_on_their_way_to_the_host(summary):
    timeline = Timeline().forward(0, 10).backward(10, 20).reduce(20, 40).copy(40, 140).update(200, 210)
    assert_forecast(summary(timeline), 210, 210)


def test_a_backward_inside_forward_is_no_micro_batch(summary):
    assert summary(stalled(Timeline().forward(0, 1).backward(1, 2), 2))["micro_batches"] == 1


def test_launches_that_the_profiler_dropped(summary):
    whole, lossy = stalled(), stalled()
    lossy.events = [e for e in lossy.events if e["cat"] != "cuda_runtime" or e["args"]["correlation"] != 5]
    assert summary(lossy) == summary(whole)


def test_a_saturated_link_sets_the_forecast(summary):
    timeline = Timeline().forward(0, 10).backward(10, 20).reduce(20, 120).backward(20, 30).reduce(120, 220)
    assert_forecast(summary(timeline.backward(120, 130).reduce(220, 320).update(320, 330)), 330, 330)


def test_idle_time_of_the_host_stays(summary):
    timeline = Timeline().forward(0, 10).backward(50, 60).reduce(60, 70).backward(70, 90).update(100, 110)
    assert_forecast(summary(timeline), 110, 100)


def test_reductions_on_the_compute_stream_could_overlap(summary):
    timeline = Timeline().forward(0, 10).backward(10, 20).reduce(20, 30, COMPUTE_STREAM).backward(30, 50)
    assert_forecast(summary(timeline.reduce(50, 55, COMPUTE_STREAM).update(55, 60)), 60, 50)


def always_late():
    """Rank 1's forward takes 40 ms longer. Each transfer takes 2 ms, and the two clocks differ."""
    fast = Timeline(0, 2).forward(0, 10).backward(10, 20).reduce(20, 62).backward(20, 30).reduce(62, 72)
    slow = Timeline(1, 2, clock=5000).forward(0, 50).backward(50, 60).reduce(60, 62).backward(60, 70).reduce(70, 72)
    return fast.backward(62, 72).reduce(72, 82).update(82, 84), slow.backward(70, 80).reduce(80, 82).update(82, 84)


def test_a_rank_that_is_always_slowest(summary, report, tmp_path):
    result = summary(*always_late())
    split = {rank: (table["transfer"], table["waiting"]) for rank, table in result["ms_by_rank"].items()}
    assert split == {"0": pytest.approx((6, 56)), "1": pytest.approx((6, 0))}
    assert result["late_rank"] == {"rank": 1, "share_of_waiting": 1, "always": True}
    assert_forecast(result, 84, 84)
    assert "rank 1 causes 100% of the waiting. The fixes won't help" in report(tmp_path)


def test_a_rank_that_only_started_late_is_not_blamed(summary):
    early = Timeline(0, 2).forward(0, 10).backward(10, 20).reduce(20, 321)
    late = Timeline(1, 2).forward(300, 310).backward(310, 320).reduce(320, 321)
    for timeline in (early, late):
        timeline.update(321, 322).forward(322, 332).backward(332, 342).reduce(342, 343).update(343, 344)
    assert summary(early, late)["late_rank"] is None


def test_collectives_that_only_one_rank_recorded_are_not_paired(summary):
    fast, slow = always_late()
    fast.send(84, 85)
    in_flight = next(event for event in fast.events if "nccl" in event["name"])
    fast.events.append(
        {**in_flight, "ts": fast.clock - 3000, "dur": 3000, "args": {**in_flight["args"], "correlation": 0}}
    )
    assert summary(fast, slow)["ms_by_rank"]["0"]["waiting"] == pytest.approx(56)


def test_lateness_that_moves_between_ranks(summary, report, tmp_path):
    """Each rank has one slow kernel, and stock makes the other wait for it. Transfers take 1 ms."""
    first = Timeline(0, 2).forward(0, 10).backward(10, 60).reduce(60, 61).backward(60, 70).reduce(70, 71)
    first.backward(70, 80).reduce(80, 122).update(122, 124)
    second = Timeline(1, 2).forward(0, 10).backward(10, 20).reduce(20, 61).backward(20, 30).reduce(61, 71)
    second.backward(61, 121).reduce(121, 122).update(122, 124)
    result = summary(first, second)
    assert result["late_rank"]["always"] is False
    assert_forecast(result, 124, 93)
    assert "The late rank changes" in report(tmp_path)


@pytest.mark.parametrize(
    ("timelines", "note"),
    [
        (lambda: [Timeline().forward(0, 1).backward(1, 2)], "No NCCL kernel"),
        (lambda: [Timeline().forward(0, 1).norm(1, 2)], "No backward pass"),
        (lambda: [stalled(Timeline(0, 2)), stalled(Timeline(1, 2)).norm(235, 236)], "different collectives"),
    ],
)
def test_no_forecast_without_grounds(summary, timelines, note):
    result = summary(*timelines())
    assert result["forecast"] is None and note in result["notes"][0]


def test_missing_ranks_are_owned_up_to(summary):
    assert "1 of 8 ranks" in summary(stalled(Timeline(3, 8)))["notes"][0]


def test_the_newest_of_a_ranks_traces_is_used(summary):
    result = summary(stalled(Timeline(clock=9000)), Timeline().forward(0, 1))
    assert result["ms"]["elapsed"] == pytest.approx(235) and "0.json" in result["notes"][0]


def test_a_cycle_that_one_rank_has_not_written_is_left_out(summary):
    result = summary(stalled(Timeline(0, 2)), stalled(Timeline(0, 2, clock=60_000)), stalled(Timeline(1, 2)))
    assert "0.json" in result["notes"][0] and "1.json" not in result["notes"][0]
