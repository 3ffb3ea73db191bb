"""compare.sh as the user runs it."""

import codecs
import json
import os
import re
import subprocess
import sys
import tempfile

import pytest
from harness.processes import ROOT

from deepspeed_overlay.compare import cli, launch
from deepspeed_overlay.compare.job import RankResult, Run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from transformers import GPT2Config, GPT2LMHeadModel, T5Config

    folder = tmp_path_factory.mktemp("user")
    config = GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=32, vocab_size=64, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder / "my model")
    config.save_pretrained(folder / "cut-short")
    (folder / "cut-short/model.safetensors").write_bytes((folder / "my model/model.safetensors").read_bytes()[:100])
    T5Config().save_pretrained(folder / "t5")
    (folder / "ds.json").write_bytes(codecs.BOM_UTF8 + (ROOT / "tests/data/trainer_zero3.json").read_bytes())
    (folder / "budget.json").write_text('{"zero_optimization": {}, "zero_overlay": {"memory_budget": "1GB"}}')
    return folder


def test_trains_the_users_model_with_the_users_config(folder, tmp_path):
    command = [ROOT / "scripts/compare.sh", "--model", "my model", "--config", "ds.json"]
    env = {**os.environ, "DS_OVERLAY_PYTHON": sys.executable, "DS_OVERLAY": "0", "TMPDIR": str(tmp_path)}
    run = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "[stock] step 1 of" in run.stderr and "[fixes] step 1 of" in run.stderr
    assert "train_batch_size is 4 in place of 128" in run.stdout
    assert re.search(r"^Losses +equal bit for bit", run.stdout, re.MULTILINE)
    assert re.search(r"^Weights +equal bit for bit", run.stdout, re.MULTILINE)
    assert re.search(r"^Fix .*event_release is on", run.stdout, re.MULTILINE)
    assert re.search(r"^Peak memory +([\d,]+ MB|not measured)", run.stdout, re.MULTILINE)
    assert not list(tmp_path.glob("compare-*"))


def test_the_shape_of_the_job_and_json(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    shape = ["--sequence-length", "8", "--batch-size", "3", "--accumulation", "2", "--checkpointing", "--lora", "4"]
    assert cli.main(["--model", "my model", *shape, "--steps", "7", "--memory-budget", "90%", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["job"]["config"]["train_batch_size"] == 2 * 3 * 2
    stock, fixed = (result["runs"][name]["losses_by_rank"] for name in ("stock", "fixes"))
    assert stock == fixed and [len(losses) for losses in fixed] == [14, 14]
    assert fixed[0][:2] != fixed[0][-2:], "the adapters learned nothing"
    assert result["weights"]["same_bits"] and result["budget"]["weights"]["same_bits"] and result["fix_was_on"]
    spent = [any("memory_budget is" in line for line in run["fixes"]) for run in (result, result["budget"])]
    assert spent == [False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ranks", "1"], "at least 2"),
        (["--ranks", "two"], "--ranks"),
        (["--ranks", "1000"], "at most"),
        (["--steps", "0"], "from 1 up"),
        (["--model", "my model", "--sequence-length", "33"], "32"),
        (["--memory-budget", "70"], "--memory-budget is 70 bytes"),
        (["--memory-budget", "lots", "--", "true"], "--memory-budget must be a size"),
        (["--memory-budget", "auto"], "--memory-budget must be a size"),
        (["--memory-budget", "70GB", "--steps", "6"], "needs --steps 7 or more"),
        (["--memory-budget", "70GB", "--config", "budget.json"], "would take precedence"),
        (["--timeout", "5"], "is for a launch command"),
        (["torchrun", "train.py"], "goes after --"),
        (["--"], "no command"),
        (["--lora", "--", "true"], "--lora is for the built-in job"),
        (["--config", "missing.json"], "can't read the config missing.json"),
        (["--config", "t5"], "can't read the config t5"),
        (["--model", "./missing"], "not a folder"),
        (["--model", "ds.json"], "not a folder"),
        (["--model", "."], "no config.json"),
        (["--model", "not a/hub/name"], "can't load the model"),
        (["--model", "t5"], "not a causal language model"),
        (["--model", "cut-short"], "can't load the model cut-short"),
    ],
)
def test_bad_input_gets_one_line(folder, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(folder)
    assert cli.main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("compare.sh: ") and message in line


@pytest.mark.parametrize("arguments", [[], ["--", "true"]])
def test_an_unknown_switch_gets_one_line(monkeypatch, capsys, arguments):
    monkeypatch.setenv("DS_OVERLAY", "required")
    assert cli.main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("compare.sh: DS_OVERLAY='required' is neither on")


def test_different_losses_fail_and_keep_the_logs(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(launch, "run", lambda job, fixes, *_: Run([RankResult([1.0 + fixes], 1, 1.0, 0)], []))
    assert cli.main([]) == 1
    output = capsys.readouterr().out
    assert "DIFFERENT" in output and str(next(tmp_path.glob("compare-*"))) in output
