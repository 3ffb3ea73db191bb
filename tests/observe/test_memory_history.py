"""The recorder shares torch's one history of CUDA memory with the script. A stand-in plays CUDA's allocator."""

import gzip
from pathlib import Path
from unittest import mock

import pytest
import torch

from deepspeed_overlay.observe import WARM_UP_STEPS, recorder


@pytest.fixture
def history(monkeypatch):
    """The settings in force, or nothing."""
    settings = {}

    def record(enabled="all", **options):
        settings.clear()
        settings.update({"enabled": enabled, **options} if enabled else {})

    monkeypatch.setattr(torch.cuda.memory, "_record_memory_history", record)
    monkeypatch.setattr(torch.cuda.memory, "_dump_snapshot", lambda path: Path(path).write_text(str(bool(settings))))
    monkeypatch.setattr(torch._C, "_cuda_isHistoryEnabled", lambda: bool(settings), raising=False)
    monkeypatch.setattr(torch.autograd.profiler.profile, "_prepare_trace", None)
    monkeypatch.setattr(torch.autograd.profiler.emit_nvtx, "__enter__", None)
    monkeypatch.setattr(torch.autograd.profiler.emit_itt, "__enter__", None)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(recorder, "get_accelerator", lambda: mock.Mock(device_name=lambda: "cuda"))
    monkeypatch.setattr(recorder, "atexit", mock.Mock())
    monkeypatch.setattr(recorder.Recorder, "_prepare_trace", lambda _: None)
    return settings


@pytest.mark.parametrize("script_begins", ["never", "before_the_import", "before_the_engine", "after_the_engine"])
def test_it_ends_only_a_history_of_its_own(history, tmp_path, script_begins):
    def reach(moment):
        if moment == script_begins:
            torch.cuda.memory._record_memory_history(max_entries=7)

    reach("before_the_import")
    observer = recorder.Recorder(tmp_path)
    reach("before_the_engine")
    observer.engine_begins()
    reach("after_the_engine")
    for _ in range(WARM_UP_STEPS):
        observer.step_ends(None, overflowed=False)
    assert history == ({} if script_begins == "never" else {"enabled": "all", "max_entries": 7})
    assert [gzip.decompress(file.read_bytes()) for file in tmp_path.iterdir()] == [b"True"]
