"""`DS_OVERLAY=require` and `ds_overlay status --config` go by what an engine really gets."""

import codecs
import json
import os
from pathlib import Path
from unittest import mock

import deepspeed
import pytest
from harness import DistributedTest
from harness.models import Stack
from harness.processes import ROOT
from harness.training import engine_for, fixes_of, make_config
from harness.variants import FIXED, FP32_SUMS, KEPT_STOCK, cases, variant

from deepspeed_overlay.compare.config_file import Launch
from deepspeed_overlay.status import command
from deepspeed_overlay.status.config_check import ConfigCheck

UNCOVERED = {
    **KEPT_STOCK,
    "no_stage": ((0,), {}, "no ZeRO stage"),
    "wide_sums": ((1,), FP32_SUMS, "fp32 with bf16 at stage 1"),
}


def why_off(config):
    check = ConfigCheck(Launch(config))
    return check.why_off(check.fix_of_the_stage)


def requiring():
    return mock.patch.dict(os.environ, DS_OVERLAY="require")


class TestTheEngineAgrees(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize(("name", "stage"), cases(FIXED))
    def test_on_what_is_covered(self, name, stage):
        config, model = variant(FIXED, name, stage)
        with requiring(), engine_for(config, model) as engine:
            assert fixes_of(engine) and why_off(config) is None

    @pytest.mark.parametrize(("name", "stage"), cases(UNCOVERED))
    def test_on_what_is_not(self, name, stage):
        config, reason = variant(UNCOVERED, name, stage)
        assert reason in why_off(config)
        with engine_for(config) as engine:
            assert not fixes_of(engine)
        with requiring(), pytest.raises(RuntimeError, match=f"DS_OVERLAY=require.*{reason}"), engine_for(config):
            pass

    def test_an_engine_that_doesnt_train_needs_no_stage(self):
        with requiring():
            engine, *_ = deepspeed.initialize(model=Stack(), config=make_config(0))
        assert engine.basic_optimizer is None


@pytest.fixture
def status(tmp_path, monkeypatch, capsys):
    """Returns the exit code, and what was printed with its spaces folded."""

    def status(name, content):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return command.status(Path(name)), " ".join("".join(capsys.readouterr()).split())

    monkeypatch.chdir(tmp_path)
    return status


ACCELERATE = "distributed_type: DEEPSPEED\nnum_processes: 8\ndeepspeed_config:\n  "
TRAINER = (ROOT / "tests/data/trainer_zero3.json").read_text()


@pytest.mark.parametrize(
    ("name", "content", "code", "text"),
    [
        ("a.json", TRAINER, 0, "event_release on"),
        ("a.json", codecs.BOM_UTF8 + TRAINER.replace("\n", "\r\n").encode(), 0, "event_release on"),
        ("a.json", TRAINER.encode("utf-16"), 2, "saved as UTF-8"),
        ("a.hjson", "# ours\nzero_optimization: {stage: 2, overlap_comm: false,}", 0, "because of overlap_comm=false"),
        ("a.json", '{"zero_optimization": {"stage": 3, "zero_quantized_gradients": true}}', 1, "quantized gradients"),
        ("a.json", '{"zero_optimization": {"stage": 3}, "amp": {"enabled": "auto"}}', 0, "event_release on"),
        ("a.json", json.dumps({**make_config(1, **FP32_SUMS), "bf16": {"enabled": "auto"}}), 1, "fp32 with bf16"),
        ("a.json", '{"train_batch_size": 8}', 1, "no ZeRO stage"),
        ("a.yaml", ACCELERATE + "zero_stage: 2", 0, "reduce_ring on"),
        ("a.yaml", ACCELERATE + "zero_stage: 3\n  offload_param_device: nvme", 1, "off (because of NVMe offload"),
        ("a.yaml", ACCELERATE.replace("8", "1") + "zero_stage: 3", 1, "a world size of 1"),
        ("a.yaml", ACCELERATE + "deepspeed_config_file: gone.json", 2, "can't read the config gone.json"),
        ("a.yaml", "distributed_type: FSDP", 2, "doesn't use DeepSpeed"),
        ("a.json", '{"zero_optimization": {"stage": "auto"}}', 2, 'the stage is "auto"'),
        ("a.json", '{"zero_optimization": {"stage": 7}}', 2, "DeepSpeed refuses the config"),
        ("a.json", '{"zero_optimization": {"stage": 2}, "bf16": true}', 2, "DeepSpeed refuses the config"),
        ("a.json", '{"zero_optimization": {"stage": 2}, "zero_overlay": {"reduce_rnig": 1}}', 2, "reduce_ring"),
        ("a.json", TRAINER[:200], 2, "not valid JSON or Hjson"),
        ("a.json", TRAINER + " " * 10**6, 2, "past the limit of 1 MB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_status_of_a_file(status, name, content, code, text):
    actual, output = status(name, content)
    assert actual == code and text in output, output


def test_accelerate_fills_in_the_file_that_it_names(status):
    Path("ds.json").write_text(json.dumps({"zero_optimization": {"stage": "auto"}}))
    code, output = status("a.yaml", ACCELERATE + "deepspeed_config_file: ds.json\n  zero_stage: 3")
    assert code == 0 and "(ZeRO-3)" in output


def test_status_names_every_setting_in_the_way(status):
    zero = {"stage": 3, "reduce_scatter": False, "zero_quantized_weights": True}
    assert "quantized weights; reduce_scatter=false" in status("a.json", json.dumps({"zero_optimization": zero}))[1]
