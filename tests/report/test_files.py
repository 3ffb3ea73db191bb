"""The forms that recordings come in, and files that are of no use."""

import codecs
import gzip
import json
import os
import pickle

import pytest
from harness.constructed import Timeline, stalled, write_snapshot

from deepspeed_overlay.report import files

HOW_TO_TRACE, HOW_TO_SNAPSHOT = "torch.profiler.profile()", "_record_memory_history"

FORMS = {
    "gzipped under a plain name": gzip.compress,
    "byte order mark": lambda data: codecs.BOM_UTF8 + data,
    "indented with CRLF": lambda data: json.dumps(json.loads(data), indent=2).replace("\n", "\r\n").encode(),
    "bare list of events": lambda data: json.dumps(json.loads(data)["traceEvents"]).encode(),
    "64-bit numbers": lambda data: data.replace(b'"args": {', b'"args": {"queued": 18446744073709551615, ', 2).replace(
        b", }", b"}"
    ),
    "inf, as the profiler writes it": lambda data: data.replace(b'"cat"', b'"blocks per SM": inf, "cat"'),
    "stray bytes in names": lambda data: data.replace(b"gemm", b"ge\xff\x01mm"),
    "longer than the parser's buffer": lambda data: data.replace(b'"cat"', b'"x": nan, ' * 4000 + b'"cat"'),
    "older categories": lambda data: data.replace(b'"kernel"', b'"Kernel"').replace(b"cuda_runtime", b"Runtime"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_report(report, trace, form):
    expected = report(trace, "--json")
    trace.write_bytes(FORMS[form](trace.read_bytes()))
    assert report(trace, "--json") == expected


def test_a_folder_may_hold_other_files(report, trace, tmp_path):
    expected = report(trace, "--json")
    (tmp_path / "ds_config.json").write_text('{"train_batch_size": 1}')
    (tmp_path / "notes.txt").write_text("slow run")
    (tmp_path / "arguments.pkl").write_bytes(pickle.dumps({"lr": 1}))
    assert report(tmp_path, trace, "--json") == expected


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_cut_short(refusal, trace, tmp_path, pack):
    snapshot = write_snapshot(tmp_path / "s", [(n, "alloc", n, n, []) for n in range(500)])
    for path, advice in ((trace, HOW_TO_TRACE), (snapshot, HOW_TO_SNAPSHOT)):
        path.write_bytes(pack(path.read_bytes())[:-40])
        message = refusal(path)
        assert "cut short" in message and advice in message


@pytest.mark.parametrize(
    ("content", "words", "advice"),
    [
        (b"", "neither", HOW_TO_TRACE),
        (b"PK\x03\x04", "neither", HOW_TO_SNAPSHOT),
        (b'{"train_batch_size": 1}', "no trace events", HOW_TO_TRACE),
        (b"[1, 2]", "not from torch.profiler", HOW_TO_TRACE),
        (b'{"traceEvents": [{"ph": "X", "cat": "kernel"}]}', "not from torch.profiler", HOW_TO_TRACE),
        (b'{"traceEvents": [{"ph": "X", "cat": "cpu_op", "name": "mm"}]}', "no GPU activity", HOW_TO_TRACE),
        (pickle.dumps([1]), "not a memory snapshot", HOW_TO_SNAPSHOT),
        (pickle.dumps({"segments": [], "device_traces": [[]]}), "no history", HOW_TO_SNAPSHOT),
    ],
)
def test_wrong_file(refusal, tmp_path, content, words, advice):
    (tmp_path / "file").write_bytes(content)
    message = refusal(tmp_path / "file")
    assert words in message and advice in message


def test_a_pickle_runs_no_code(refusal, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "file").write_bytes(pickle.dumps({"segments": MakesAFolder()}))
    assert "refers to code" in refusal(tmp_path / "file")
    assert not (tmp_path / "made").exists()


def test_too_large_is_refused_before_it_is_read(refusal, trace):
    os.truncate(trace, files.LIMIT_BYTES[files.Kind.TRACE] + 1)
    assert "past the limit for a trace: 10 GB" in refusal(trace)


def test_too_large_once_unpacked(refusal, trace, monkeypatch):
    monkeypatch.setitem(files.LIMIT_BYTES, files.Kind.TRACE, 10**5)
    trace.write_bytes(gzip.compress(trace.read_bytes() + b" " * 10**6))
    assert "past the limit" in refusal(trace)


def test_bad_arguments(refusal, trace, tmp_path):
    (tmp_path / "empty").mkdir()
    snapshot = write_snapshot(tmp_path / "s", [(0, "alloc", 1, 1, [])])
    assert "No such file" in refusal(tmp_path / "missing")
    assert "holds no trace" in refusal(tmp_path / "empty")
    assert "same kind" in refusal(trace, "--baseline", snapshot)
    assert "--plot takes" in refusal(trace, "--plot", trace)
    assert "--plot takes" in refusal(trace, "--plot", tmp_path / "missing/p.png")


def test_the_shortest_recordings_can_be_drawn(report, tmp_path):
    Timeline().forward(0, 1).write(tmp_path / "t")
    write_snapshot(tmp_path / "s", [(0, "alloc", 1, 1, [])])
    report(tmp_path, "--plot", tmp_path / "p.png")
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_a_folder_with_two_recorded_runs(report, refusal, tmp_path):
    for rank, second in enumerate((10, 11)):
        stalled(Timeline(rank, 2)).write(tmp_path / f"stock-20260101-1200{second}-rank{rank}.trace.json")
    assert "Forecast" in report(tmp_path)
    write_snapshot(tmp_path / "20260101-130000-rank1.memory.pickle", [])
    assert "of several runs" in refusal(tmp_path)
