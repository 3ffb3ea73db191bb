"""Events whose times can't be true are skipped and counted. Unusual times that can be true are kept."""

import copy
import gzip
import json
import math

import pytest
from harness.constructed import Timeline, stalled

from .test_recordings import traces

NO_NUMBERS = [math.nan, math.inf, -math.inf, None, "soon", [], 10**400]
BAD_STARTS = [{"ts": value} for value in (*NO_NUMBERS, 0, -1, 7e12, 8e12, 1e308)]
BAD_LENGTHS = [{"dur": value} for value in (*NO_NUMBERS, -5, 6e7, 1e308)]
PICKS = {
    "kernel": lambda event: event.get("cat") == "kernel" and "nccl" not in event["name"],
    "collective": lambda event: event.get("cat") == "kernel" and "nccl" in event["name"],
    "copy": lambda event: event.get("cat") == "gpu_memcpy",
    "runtime_call": lambda event: event.get("name") == "cudaLaunchKernel",
    "backward_node": lambda event: event.get("name", "").startswith("autograd::engine::evaluate_function: MmBackward"),
    "annotation": lambda event: event.get("cat") == "user_annotation" and "Optimizer.step" in event["name"],
}


@pytest.fixture
def recording():
    return json.loads(gzip.decompress(traces("stock")[0].read_bytes()))


@pytest.fixture
def summary(report, tmp_path):
    """Of an edited rank 0, beside the recorded rank 1."""

    def run(recording):
        (tmp_path / "rank0.json").write_text(json.dumps(recording))
        return report(tmp_path / "rank0.json", traces("stock")[1], "--json")["time"]

    return run


def figures(summary):
    return {key: value for key, value in summary.items() if key not in ("notes", "skipped")}


def middle(recording, kind):
    events = list(filter(PICKS[kind], recording["traceEvents"]))
    return events[len(events) // 2]


def start_clock_at(recording, moment, pick=lambda event: True):
    shift = min(event["ts"] for event in recording["traceEvents"] if pick(event)) - moment
    for event in recording["traceEvents"]:
        event["ts"] -= shift


@pytest.mark.parametrize(
    ("kind", "damage"),
    [(kind, damage) for kind in PICKS for damage in BAD_STARTS]
    + [(kind, damage) for kind in ("kernel", "collective", "copy", "backward_node") for damage in BAD_LENGTHS],
    ids=lambda value: str(value)[:20],
)
def test_one_bad_event_changes_no_figure(summary, recording, kind, damage):
    clean = summary(recording)
    recording["traceEvents"].insert(0, middle(recording, kind) | damage)
    result = summary(recording)
    assert figures(result) == figures(clean)
    assert (clean["skipped"], result["skipped"]) == ({}, {"0": {kind: 1}})


@pytest.mark.parametrize("stamp", [0, math.nan])
@pytest.mark.parametrize("kind", ["kernel", "collective", "copy", "runtime_call", "backward_node"])
def test_the_loss_of_an_event_spoils_nothing_else(summary, recording, kind, stamp):
    clean = summary(recording)
    middle(recording, kind)["ts"] = stamp
    result = summary(recording)
    assert (result["micro_batches"], result["ms"]["elapsed"]) == (clean["micro_batches"], clean["ms"]["elapsed"])
    assert result["late_rank"]["rank"] == 1
    assert result["forecast"]["reachable_ms"] == pytest.approx(clean["forecast"]["reachable_ms"], rel=0.05)


def test_a_kernel_that_lasts_from_zero_to_its_true_end(summary, recording):
    clean, kernel = summary(recording), middle(recording, "kernel")
    recording["traceEvents"].append(kernel | {"ts": 0, "dur": kernel["ts"] + kernel["dur"]})
    assert figures(summary(recording)) == figures(clean)


def test_the_text_says_what_was_skipped(report, tmp_path):
    timeline = stalled()
    kernel = timeline.events[1]
    timeline.events += [kernel | {"ts": 0}] * 20 + [kernel | {"cat": "gpu_memcpy", "dur": math.nan}]
    text = report(timeline.write(tmp_path / "t.json"))
    assert "Elapsed 235.0" in text and "t.json: skipped" in text and "kernel (20), copy (1)" in text


def test_no_usable_time_at_all(refusal, tmp_path):
    timeline = stalled()
    timeline.events = [event | {"ts": math.nan} for event in timeline.events]
    assert "no GPU activity with usable times" in refusal(timeline.write(tmp_path / "t"))


@pytest.mark.parametrize("moment", [0, 1, 5000])
@pytest.mark.parametrize("first", [lambda event: True, PICKS["kernel"]], ids=["event", "kernel"])
def test_a_clock_may_start_at_zero(summary, recording, first, moment):
    clean = summary(recording)
    start_clock_at(recording, moment, first)
    result = summary(recording)
    assert result["ms"] == pytest.approx(clean["ms"], abs=1e-3) and result["notes"] == clean["notes"]


@pytest.mark.parametrize("kind", ["kernel", "runtime_call"])
def test_a_zero_is_found_on_such_a_clock_too(summary, recording, kind):
    start_clock_at(recording, 0)
    clean = summary(recording)
    recording["traceEvents"].insert(0, middle(recording, kind) | {"ts": 0})
    result = summary(recording)
    assert figures(result) == figures(clean) and result["skipped"] == {"0": {kind: 1}}


@pytest.mark.parametrize("pause", [-6e8, 6e8])
def test_a_lone_kernel_is_believed_if_its_launch_agrees(summary, recording, pause):
    kernel = middle(recording, "kernel")
    pair = [
        e for e in recording["traceEvents"] if e.get("args", {}).get("correlation") == kernel["args"]["correlation"]
    ]
    for event in copy.deepcopy(pair):
        event["args"]["correlation"] = 10**6 if pause > 0 else 0
        recording["traceEvents"].append(event | {"ts": event["ts"] + pause})
    result = summary(recording)
    assert result["ms_by_rank"]["0"]["elapsed"] * result["micro_batches"] == pytest.approx(6e5, rel=0.01)
    assert not any("skipped" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("timeline", "elapsed"),
    [
        (stalled(stalled(), 600_000), 600_235),
        (stalled().reduce(235, 600_000), 600_000),
        (stalled().reduce(235, 600_000).update(600_000, 600_001), 600_001),
        (stalled(Timeline().forward(0, 600_000), 600_000), 600_235),
        (stalled(Timeline(clock=-1000)), 235),
    ],
)
def test_long_pauses_and_long_waits_are_kept(report, tmp_path, timeline, elapsed):
    time = report(timeline.write(tmp_path / "t"), "--json")["time"]
    assert time["ms"]["elapsed"] * time["micro_batches"] == pytest.approx(elapsed)
    assert not any("skipped" in note for note in time["notes"])
