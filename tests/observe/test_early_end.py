"""The recorder says so when it has nothing, or nothing that the report can read."""

import os
from unittest import mock

import deepspeed  # noqa: F401 (before the recorder, which imports the fixes)
import pytest
import torch

from deepspeed_overlay.observe import recorder


@pytest.fixture
def observer(monkeypatch, tmp_path):
    monkeypatch.setattr(recorder, "get_accelerator", lambda: mock.Mock(device_name=lambda: "cpu"))
    monkeypatch.setattr(recorder, "atexit", mock.Mock())
    monkeypatch.setattr(recorder, "wrap", mock.Mock())
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    return recorder.Recorder(tmp_path)


def end_the_process():
    for call in recorder.atexit.register.mock_calls:
        call.args[0](os.getpid())


def test_a_cpu_is_told_at_the_start(observer, capsys):
    observer.engine_begins()
    assert "`ds_overlay report` won't be able to read" in capsys.readouterr().out


def test_a_job_that_ends_too_soon_is_told_once(observer, capsys):
    observer.engine_begins()
    observer.step_ends(None, overflowed=False)
    end_the_process()
    assert capsys.readouterr().err.count("it begins with step 5, and the job ended after 1") == 1


@pytest.mark.parametrize(("rank", "is_told"), [("0", True), ("1", False), ("", False)])
def test_a_job_without_an_engine_is_told_by_rank_0_and_not_by_its_launcher(
    observer, capsys, monkeypatch, rank, is_told
):
    monkeypatch.setenv("RANK", rank)
    end_the_process()
    assert ("nothing was recorded" in capsys.readouterr().err) == is_told
