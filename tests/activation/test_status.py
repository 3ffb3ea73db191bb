"""`ds_overlay status` exits 0 only where an unchanged training script would get the fixes."""

import json
from pathlib import Path

import deepspeed
import pytest
import torch
from harness.processes import HOOK, other_release, overlay_route, python

from deepspeed_overlay import cli
from deepspeed_overlay.activation import SUPPORTED_VERSIONS, current_route

MODULE = ("-m", "deepspeed_overlay", "status")
HOOKED = ("-c", HOOK + "import runpy; runpy.run_module('deepspeed_overlay', run_name='__main__')", "status")


def status(command, **options):
    """Returns the exit code, the rows by name, and what is said of each fix."""
    run = python(*command, **options)
    assert "Traceback" not in run.stderr, run.stderr
    rows = dict(line.split(maxsplit=1) for line in run.stdout.splitlines())
    fixes = [value for value in rows.values() if value.startswith(("on (", "off ("))]
    assert fixes, run.stdout
    return run.returncode, rows, fixes


def assert_stock(outcome, reason):
    code, rows, fixes = outcome
    assert (code, rows["route"]) == (1, "stock")
    assert all(fix.startswith("off") and reason in fix for fix in fixes), fixes


def test_in_force():
    code, rows, fixes = status(HOOKED)
    assert (code, rows["route"], rows["deepspeed"]) == (0, current_route().value, deepspeed.__version__)
    assert torch.__version__.startswith(rows["torch"])
    assert all(fix.startswith("on") for fix in fixes), fixes


def test_switched_off():
    assert_stock(status(MODULE, DS_OVERLAY="0"), "DS_OVERLAY")


def test_misspelt_switch():
    run = python(*HOOKED, DS_OVERLAY="required")
    (line,) = run.stderr.splitlines()
    assert (run.returncode, run.stdout) == (2, "")
    assert line.startswith("ds_overlay status: DS_OVERLAY='required' is neither on")


def test_unsupported_version(tmp_path):
    outcome = status(HOOKED, first_on_path=other_release(tmp_path, "0.1.2"))
    assert_stock(outcome, f"found DeepSpeed 0.1.2; supported: {SUPPORTED_VERSIONS[0]}")
    assert outcome[1]["deepspeed"] == "0.1.2"


@overlay_route
def test_without_the_hook():
    assert_stock(status(MODULE), "deepspeed_overlay.enable()")


def test_needs_a_command():
    run = python("-m", "deepspeed_overlay")
    assert run.returncode == 2 and "usage: ds_overlay" in run.stderr


@pytest.fixture
def status_of(tmp_path, monkeypatch, capsys):
    """Returns the exit code, and what was printed with its spaces folded."""

    def status_of(text, *options, budget=""):
        Path("my job").mkdir(exist_ok=True)
        Path("my job/job.yaml").write_text(text if isinstance(text, str) else json.dumps(text))
        monkeypatch.setenv("DS_OVERLAY_MEMORY_BUDGET", budget)
        code = cli.main(["status", "--config", "my job/job.yaml", *options])
        return code, " ".join("".join(capsys.readouterr()).split())

    monkeypatch.chdir(tmp_path)
    Path("z3.json").write_text(json.dumps(zero(3, bf16={"enabled": "auto"})))
    return status_of


def zero(stage, **more):
    return {"zero_optimization": {"stage": stage}, **more}


def budget_of(value, stage=3, **more):
    return zero(stage, zero_overlay={"memory_budget": value, **more})


FACTORY = "### model\nmodel_name_or_path: llama\nstage: sft\nbf16: true\nlearning_rate: 1.0e-5\n"
AXOLOTL = "base_model: llama\nbf16: auto\nfp16:\noptimizer: adamw_torch\n"
WIDE_SUMS = "deepspeed: {zero_optimization: {stage: 1}, bf16: {enabled: auto}, data_types: {grad_accum_dtype: fp32}}"


@pytest.mark.parametrize(
    ("text", "code", "said"),
    [
        (FACTORY + "deepspeed: z3.json  # from the current folder", 0, "event_release on"),
        (AXOLOTL + "deepspeed: z3.json", 0, "event_release on"),
        (AXOLOTL + "deepspeed:\n  zero_optimization:\n    stage: 2\n    reduce_bucket_size: 5e8", 0, "reduce_ring on"),
        (FACTORY + f"deepspeed: '{json.dumps(zero(2))}'", 0, "reduce_ring on"),
        (FACTORY + WIDE_SUMS, 1, "fp32 with bf16 at stage 1"),
        (FACTORY.replace("true", "false") + WIDE_SUMS, 0, "reduce_ring on"),
        (FACTORY, 2, 'names no DeepSpeed config under "deepspeed"'),
        (AXOLOTL + "deepspeed:", 2, 'names no DeepSpeed config under "deepspeed"'),
        (AXOLOTL + "deepspeed: true", 2, "must be a file's name or an object of settings"),
        (AXOLOTL + "deepspeed: gone.json", 2, "gone.json: No such file or directory. It is looked for from the cur"),
        (AXOLOTL + "deepspeed: my job/job.yaml", 2, "has no DeepSpeed setting"),
        (AXOLOTL + "deepspeed: z3.json\nzero_overlay: {}", 2, 'It belongs in the config under "deepspeed"'),
        (zero(2, bf16=True), 2, "bf16 must be an object of settings"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_follows_a_stacks_file(status_of, text, code, said):
    actual, output = status_of(text)
    assert actual == code and said in output, output


ACCELERATE = "distributed_type: DEEPSPEED\nnum_processes: 1\ndeepspeed_config: {zero_stage: 2}"
OFFLOADS = {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}


@pytest.mark.parametrize(
    ("text", "ranks", "code", "said", "is_halved"),
    [
        (zero(2), [], 0, "ranks not given", True),
        (zero(2), ["--ranks=1"], 0, "one rank sends no gradients", False),
        (ACCELERATE, [], 0, "ranks 1, from num_processes", False),
        (ACCELERATE, ["--ranks=8"], 0, "ranks 8, from --ranks", True),
        (zero(3), ["--ranks=1"], 1, "ZeRO-3 keeps stock's gathers", False),
        (zero(3), ["--ranks=2"], 0, "event_release on", False),
        (OFFLOADS, ["--ranks=1"], 0, "event_release on", False),
    ],
)
def test_says_what_this_many_ranks_get(status_of, text, ranks, code, said, is_halved):
    actual, output = status_of(text, *ranks)
    assert (actual, "half the bytes" in output) == (code, is_halved) and said in output, output


@pytest.mark.parametrize(
    ("config", "variable", "code", "said"),
    [
        (zero(3), "", 0, "memory_budget none"),
        (zero(2), "85%", 0, "memory_budget 85% of each device, from DS_OVERLAY_MEMORY_BUDGET"),
        (budget_of("70GB"), "", 0, "memory_budget 70 GB for each device, from zero_overlay.memory_budget"),
        (budget_of("70GB"), "85%", 0, "takes precedence over DS_OVERLAY_MEMORY_BUDGET=85%"),
        (budget_of("auto"), "85%", 0, "memory_budget none, from zero_overlay.memory_budget"),
        (budget_of(0), "", 0, "memory_budget 0 GB"),
        (budget_of("70GB", event_release=False), "", 1, "It is unused, because event_release is off"),
        (zero(0), "85%", 1, "It is unused, because of a config with no ZeRO stage"),
        (budget_of(70), "", 2, '"70GB"'),
        (zero(3), "85", 2, '"85%"'),
        (zero(3, ds_overlay={}), "", 2, 'must be named "zero_overlay"'),
        (zero(3, deepspeed_overlay={}), "", 2, 'must be named "zero_overlay"'),
    ],
)
def test_shows_the_budget_and_its_source(status_of, config, variable, code, said):
    actual, output = status_of(config, budget=variable)
    assert actual == code and said in output, output


def test_zero3_on_one_rank_still_has_its_budget(status_of):
    _, output = status_of(budget_of("70GB"), "--ranks=1")
    assert "event_release off" in output and "memory_budget 70 GB" in output and "It is unused" not in output


@pytest.mark.parametrize(
    ("optimizer", "state"),
    [({"type": "AdamW"}, "on"), ({"type": "SGD"}, "off"), ({"type": "Adam", "params": {"torch_adam": True}}, "off")],
)
def test_the_offloaded_update_is_for_cpu_adam_only(status_of, optimizer, state):
    config = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}, "optimizer": optimizer}
    assert f"offload_update {state} (" in status_of(config)[1]


def test_ranks_need_a_config(capsys):
    assert cli.main(["status", "--ranks=2"]) == 2 and "--ranks needs --config" in capsys.readouterr().err
