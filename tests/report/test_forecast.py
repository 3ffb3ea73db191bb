"""What the forecast adds to the removal of stalls, on constructed traces with answers worked out by hand."""

import pytest
from harness.constructed import COMPUTE_STREAM, SIDE_STREAM, Timeline

FACTS = {"stage": 3, "accumulation": 1, "trained_bytes": 0, "frozen_bytes": 20e9, "peak_bytes": 10e9}


@pytest.fixture
def forecast(report, tmp_path):
    def forecast(timeline, *options):
        return report(timeline.write(tmp_path / "t.json"), "--json", *options)["time"]["forecast"]

    return forecast


@pytest.mark.parametrize(
    ("ranks", "name", "transfer"), [(8, "allreduce", 40), (2, "allreduce", 70), (8, "reduce", 70)]
)
def test_a_gradient_crosses_the_link_once(forecast, ranks, name, transfer):
    timeline = Timeline(0, ranks).forward(0, 10).backward(10, 20).reduce(20, 90, name=name).update(90, 100)
    assert forecast(timeline) == pytest.approx({"per": "step", "ms": 100, "reachable_ms": 30 + transfer})


@pytest.mark.parametrize(("transfer", "reachable"), [(40, 10 + 80 + 5 + 10), (160, 10 + 10 + 160 + 10)])
def test_a_large_bucket_leaves_in_pieces(forecast, transfer, reachable):
    """Of eight pieces, the last follows backward on a fast link. A slow one is busy from the first on."""
    timeline = Timeline(0, 2).forward(0, 10).backward(10, 90).reduce(90, 90 + transfer, megabytes=1024)
    assert forecast(timeline.update(90 + transfer, 100 + transfer))["reachable_ms"] == pytest.approx(reachable)


def test_what_zero1_sends_after_backward_goes_under_it(forecast):
    timeline = Timeline(0, 2).forward(0, 10).backward(10, 90)
    for start in range(90, 130, 10):
        timeline.reduce(start, start + 10, COMPUTE_STREAM, megabytes=128)
    assert forecast(timeline.update(130, 140))["reachable_ms"] == pytest.approx(10 + 80 + 10 + 10)


@pytest.mark.parametrize(("said", "reachable"), [({}, 105), ({"each_backward_waits": 1}, 125)])
def test_the_next_forward_runs_over_reductions_unless_the_recorder_says_not(forecast, said, reachable):
    timeline = Timeline(0, 2).forward(0, 10).backward(10, 20).reduce(20, 60).forward(60, 70).backward(70, 80)
    timeline.header["zero_overlay"] = {**FACTS, "stage": 2, "device_bytes": 80e9, **said}
    assert forecast(timeline.reduce(80, 120).update(120, 125))["reachable_ms"] == pytest.approx(reachable)


def zero3(gather, **facts):
    """Four layers, with 10 ms of forward and 20 of backward each, and reductions of 2. Nothing overlaps."""
    timeline, now = Timeline(0, 8), 0
    for _ in range(4):
        timeline.gather(now, now + gather, node=None).forward(now + gather + 1, now := now + gather + 11)
    timeline.backward(now, now)
    for _ in range(4):
        timeline.gather(now, now + gather).backward(now + gather + 1, now := now + gather + 21)
        timeline.reduce(now, now := now + 2, name="_reduce_scatter_base")
    if facts:
        timeline.header["zero_overlay"] = {**FACTS, "device_bytes": 80e9, **facts}
    return timeline.update(now, now + 5)


@pytest.mark.parametrize(("gather", "forward", "backward"), [(4, 4 + 40, 4 + 80 + 2), (30, 120 + 10, 128 + 10)])
def test_zero3_takes_as_long_as_its_busier_lane(forecast, gather, forward, backward):
    measured = 8 * (gather + 1) + 120 + 8 + 5
    expected = {"per": "step", "ms": measured, "reachable_ms": forward + backward + 5}
    assert forecast(zero3(gather)) == pytest.approx(expected)


def test_zero3_gathers_no_weight_again_to_recompute(forecast):
    timeline = Timeline(0, 8).gather(0, 100, node=None).forward(100, 101).backward(101, 102)
    timeline.gather(102, 202).backward(202, 203).gather(203, 303).backward(303, 305).update(305, 310)
    assert forecast(timeline)["reachable_ms"] == pytest.approx(101 + (50 + 50 + 4 / 2) + 5)


def test_zero3_keeps_a_share_of_the_hosts_time_and_all_of_the_updates(forecast):
    timeline = Timeline(0, 8).gather(0, 2, node=None).forward(2, 3).forward(201, 202)
    timeline.backward(202, 212).gather(202, 203).backward(212, 222).update(222, 223).forward(251, 252)
    assert forecast(timeline)["reachable_ms"] == pytest.approx(200 / 4 + (20 + 1) + 30)


def test_zero3_counts_the_kernels_beside_its_collectives(forecast):
    timeline = Timeline(0, 8).gather(0, 2, node=None).forward(2, 12, SIDE_STREAM).forward(20, 60)
    timeline.backward(60, 70).gather(60, 61).backward(70, 80).update(80, 85)
    assert forecast(timeline)["reachable_ms"] == pytest.approx((2 + 10 + 40) + (20 + 1) + 5)


@pytest.mark.parametrize(
    ("facts", "options", "nbytes", "ms"),
    [
        ({"stage": 3}, [], 68e9, 40 + 82 + 5),
        ({"stage": 3}, ["--memory-budget", "20GB"], 20e9, 70 + 97 + 5),
        ({"stage": 3}, ["--memory-budget", "10%"], 8e9, 273),
        ({"trained_bytes": 20e9, "frozen_bytes": 0}, [], 68e9, 70 + 97 + 5),  # one gather of the two remains
    ],
)
def test_a_budget_saves_gathers(forecast, facts, options, nbytes, ms):
    assert forecast(zero3(30, **facts), *options)["with_budget"] == pytest.approx({"bytes": nbytes, "ms": ms})


def checkpointed(reduction=None, host_ms=0.0003, **facts):
    """Recomputing takes 30 of its 130 ms, and its activations 20 GB."""
    timeline = Timeline().forward(0, 30).recompute(30, 60).backward(60, 120)
    if reduction:
        timeline.reduce(120 - reduction, 120).label("zero_overlay::wait_for_reductions")
    facts = {**FACTS, "stage": 2, "device_bytes": 80e9, "recomputed_bytes": 20e9, **facts}
    timeline.header["zero_overlay"] = facts
    return timeline.update(120 + int(host_ms), 130 + int(host_ms), host_ms)


@pytest.mark.parametrize(
    ("reduction", "budget", "ms"), [(None, "30GB", 100), (None, "20GB", 115), (5, "30GB", 100), (110, "30GB", 110)]
)
def test_a_budget_saves_recomputation_until_the_link_sets_the_time(forecast, reduction, budget, ms):
    result = forecast(checkpointed(reduction), "--memory-budget", budget)
    assert (result["ms"], result["reachable_ms"], result["with_budget"]["ms"]) == pytest.approx((130, None, ms))


@pytest.mark.parametrize(("update", "saved"), [(200, 150), (20, 30)])
def test_the_room_goes_to_optimizer_state_if_that_saves_more(forecast, update, saved):
    result = forecast(checkpointed(host_ms=update, offloaded_state_bytes=20e9), "--memory-budget", "30GB")
    assert result["with_budget"]["ms"] == pytest.approx(130 + update - saved)


def test_a_budget_saves_zero3s_recomputation(forecast):
    timeline = Timeline(0, 8).gather(0, 2, node=None).forward(2, 32).recompute(32, 62).gather(32, 34).backward(62, 122)
    timeline.header["zero_overlay"] = {**FACTS, "device_bytes": 80e9, "recomputed_bytes": 20e9}
    assert forecast(timeline.update(122, 127), "--memory-budget", "30GB")["with_budget"]["ms"] == pytest.approx(99)


def test_one_gpu_is_told_only_of_the_budget(report, tmp_path):
    text = report(checkpointed().write(tmp_path / "t.json"))
    assert "a step takes 130 ms. With a memory_budget of 68 GB it could take 100 ms (1.30x)." in text


def test_a_run_that_has_the_fix_keeps_its_idle_time(forecast):
    result = forecast(zero3(30, stage=3).label("zero_overlay::release_weight"))
    assert (result["reachable_ms"], result["with_budget"]["ms"]) == pytest.approx((381, 381 - (273 - 127)))


def test_a_budget_needs_the_recorders_facts(report, refusal, tmp_path):
    path = zero3(30, accumulation="many").write(tmp_path / "t.json")
    assert "--memory-budget needs traces" in report(path, "--memory-budget", "20GB")
    assert "--memory-budget must be a size" in refusal(path, "--memory-budget", "lots")
    assert "With a memory_budget of 68 GB it could take 127 ms" in report(zero3(30, stage=3).write(path))
