"""The order of a trace's keys means nothing, and its nesting is limited."""

import gzip
import json
import random
import tracemalloc

import pytest
from harness.constructed import Timeline, stalled

from .test_recordings import traces

ORDERS = {
    "sorted": lambda pairs: sorted(pairs, key=lambda pair: pair[0]),
    "reversed": lambda pairs: pairs[::-1],
    "shuffled": lambda pairs: random.Random(len(pairs)).sample(pairs, len(pairs)),
}
FILLER = {"stackFrames": {str(number): {"name": "f" * 1000} for number in range(1100)}}


@pytest.mark.parametrize("order", ORDERS)
def test_keys_in_any_order(report, tmp_path, order):
    for name, path in zip("ba", traces("stock"), strict=True):
        trace = json.loads(gzip.decompress(path.read_bytes()), object_pairs_hook=lambda p: dict(ORDERS[order](p)))
        (tmp_path / name).write_text(json.dumps(trace, indent=1))
    assert report(tmp_path, "--json") == report(*traces("stock"), "--json")


def test_the_header_may_be_far_from_both_ends(report, tmp_path):
    for name, base, timeline in (
        ("new", 10**18, stalled(Timeline(3, 8))),
        ("old", 0, Timeline(3, 8, 5).forward(0, 1)),
    ):
        trace = {**FILLER, "baseTimeNanoseconds": base, **timeline.header, "traceEvents": timeline.events}
        (tmp_path / name).write_text(json.dumps(trace))
    time = report(tmp_path, "--json")["time"]
    assert time["ms_by_rank"]["3"]["elapsed"] == pytest.approx(235) and "1 of 8 ranks" in time["notes"][-1]


def test_only_the_top_level_names_the_rank(report, tmp_path):
    timeline = stalled(Timeline(3, 8))
    timeline.events[0]["args"]["distributedInfo"] = {"rank": 5}
    (tmp_path / "t").write_text(json.dumps({"traceEvents": timeline.events, **timeline.header}))
    assert list(report(tmp_path, "--json")["time"]["ms_by_rank"]) == ["3"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("opening", [b"[", b'{"a":'])
@pytest.mark.parametrize(
    "before", [b"", b'{"traceEvents": ', b'{"traceEvents": [{"name": "\\\\", "args": ', b'{"traceEvents": [], "x": ']
)
def test_deep_nesting_is_refused_cheaply(refusal, trace, before, opening, pack):
    refusal(trace.parent / "missing")  # so that the imports aren't counted
    trace.write_bytes(pack(before + opening * 5000))
    tracemalloc.start()
    try:
        message, peak = refusal(trace), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "more than 100 levels deep" in message and peak < 5e6


def test_the_limit_is_exact_and_spans_the_parsers_buffers(report, refusal, trace):
    clean, expected = trace.read_bytes(), report(trace, "--json")
    trace.write_bytes(b'{"x": ' + (b"[0," + b" " * 9000) * 99 + b"0" + b"]" * 99 + b"," + clean[1:])
    assert report(trace, "--json") == expected
    trace.write_bytes(b'{"x": ' + (b"[0," + b" " * 9000) * 100 + b"0" + b"]" * 100 + b"," + clean[1:])
    assert "more than 100 levels deep" in refusal(trace)


@pytest.mark.parametrize("text", ["[{,", '"[,', '\\"[,\\', "]},"])
def test_brackets_in_names_are_no_nesting(report, tmp_path, text):
    timeline = stalled(Timeline(3, 8))
    expected = report(timeline.write(tmp_path / "t"), "--json")
    timeline.events[1]["name"] = text * 100_000
    (tmp_path / "t").write_text(json.dumps({"traceEvents": timeline.events, **timeline.header}))
    assert report(tmp_path, "--json") == expected
