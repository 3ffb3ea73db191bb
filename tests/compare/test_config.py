"""compare.sh reads the configs that users have, and fits them to the machine."""

import copy
import json
from pathlib import Path

import pytest

from deepspeed_overlay.compare import CompareError, arguments, cli
from deepspeed_overlay.compare.config import fit_config
from deepspeed_overlay.compare.config_file import read_config
from deepspeed_overlay.compare.job import Machine

TRAINER = Path(__file__).parents[1] / "data/trainer_zero3.json"
CPU, OLD_GPU, GPU = Machine(0), Machine(1, "V100"), Machine(1, "H100", has_bf16=True)
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def fit(config, machine=CPU, ranks=2):
    return fit_config(config, 100, machine, ranks)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(tmp_path, encoding):
    (tmp_path / "ds.json").write_bytes(("// größer ist besser\n" + TRAINER.read_text()).encode(encoding))
    with pytest.raises(CompareError, match="isn't saved as UTF-8"):
        read_config(tmp_path / "ds.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_reads_utf8_as_windows_saves_it(tmp_path, encoding):
    text = "// größer ist besser\n" + TRAINER.read_text()
    (tmp_path / "ds.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_config(tmp_path / "ds.json") == json.loads(TRAINER.read_text())


def test_reads_hjson(tmp_path):
    (tmp_path / "ds.hjson").write_text("# mine\nzero_optimization: {\n stage: 2,\n reduce_bucket_size: auto\n}\n")
    assert read_config(tmp_path / "ds.hjson") == {"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no object"),
        ("[1, 2]", "no object"),
        ('{\n"bf16": {"enabled": true}\n', "not valid JSON or Hjson"),
        ('{"bf16": {}, "bf16": {}}', '"bf16" appears twice'),
        ("/* unfinished", "ds.json"),
        ("compute_environment: LOCAL_MACHINE\nnum_processes: 8\n", "no DeepSpeed setting"),
    ],
)
def test_names_what_is_wrong_with_a_file(tmp_path, text, message):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(CompareError, match=message):
        read_config(tmp_path / "ds.json")


def test_fills_in_the_trainers_auto_values_and_no_others():
    original = read_config(TRAINER)
    untouched = copy.deepcopy(original)
    config, notes = fit(original)
    assert original == untouched
    assert config.pop("zero_overlay") == {"prefetch_budget": "auto"}
    assert '"auto"' not in json.dumps(config)
    zero = config["zero_optimization"]
    assert (zero["reduce_bucket_size"], zero["stage3_prefetch_bucket_size"]) == (10_000, 9_000)
    assert (zero["stage3_param_persistence_threshold"], zero["stage3_max_live_parameters"]) == (1_000, 1e9)
    assert any("hidden size 100" in note for note in notes)


@pytest.mark.parametrize(
    ("machine", "fp16", "bf16", "expected"),
    [
        (CPU, "auto", "auto", (False, False)),
        (GPU, "auto", "auto", (False, True)),
        (OLD_GPU, "auto", "auto", (True, False)),
        (GPU, True, "auto", (True, False)),
        (OLD_GPU, "auto", True, (False, True)),
    ],
)
def test_auto_picks_one_precision(machine, fp16, bf16, expected):
    config, _ = fit({"fp16": {"enabled": fp16}, "bfloat16": {"enabled": bf16}}, machine)
    assert (config["fp16"]["enabled"], config["bf16"]["enabled"]) == expected


@pytest.mark.parametrize(
    ("stated", "ranks", "expected", "changed"),
    [
        (("auto", "auto", "auto"), 2, (2, 1, 1), []),
        ((8, None, None), 2, (8, 4, 1), []),
        ((8, 2, None), 2, (8, 2, 2), []),
        ((8, None, 2), 2, (8, 2, 2), []),
        ((None, 16.0, None), 3, (48, 16, 1), []),
        ((8, None, None), 3, (6, 2, 1), BATCH_KEYS[:1]),
        ((1, None, None), 2, (2, 1, 1), BATCH_KEYS[:1]),
        ((512, 4, 2), 2, (16, 4, 2), BATCH_KEYS[:1]),
        ((4096, None, None), 2, (32, 4, 4), BATCH_KEYS[:1]),
        ((None, 1, 64), 2, (8, 1, 4), BATCH_KEYS[2:]),
    ],
)
def test_batch_fits_the_ranks_and_each_change_is_noted(stated, ranks, expected, changed):
    config, notes = fit({key: value for key, value in zip(BATCH_KEYS, stated, strict=True) if value}, ranks=ranks)
    assert tuple(config[key] for key in BATCH_KEYS) == expected
    assert [note.split()[0] for note in notes] == list(changed)


@pytest.mark.parametrize("config", [{}, {"optimizer": {"type": "Adam"}}, {"optimizer": {"type": "Lamb"}}])
def test_optimizer_needs_no_compiler(config):
    assert fit(config)[0]["optimizer"]["params"]["torch_adam"] is True


@pytest.mark.parametrize("zero", [{"offload_optimizer": {"device": "cpu"}}, {"cpu_offload": True}])
@pytest.mark.parametrize(("cards", "ranks"), [(0, 2), (1, 1), (4, 4)])
def test_an_offloaded_job_keeps_cpu_adam_and_has_one_gpu_to_itself(zero, cards, ranks, monkeypatch, tmp_path):
    (path := tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2, **zero}}))
    monkeypatch.setattr("deepspeed_overlay.compare.device.find_machine", lambda: Machine(cards))
    job = cli._prepare(arguments.parse(["--config", str(path)], "compare"), [])
    assert job.ranks == ranks and "torch_adam" not in job.config["optimizer"]["params"]


def test_keeps_an_optimizer_of_pytorchs():
    optimizer = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}
    assert fit({"optimizer": optimizer})[0]["optimizer"] == optimizer


def test_reports_to_no_monitor():
    config, notes = fit({"wandb": {"enabled": True}, "tensorboard": {"enabled": False}})
    assert not {"wandb", "tensorboard"} & set(config)
    assert [note.split()[0] for note in notes] == ["wandb"]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"train_batch_size": 0}, "train_batch_size"),
        ({"train_micro_batch_size_per_gpu": 1.5}, "train_micro_batch_size_per_gpu"),
        ({"gradient_accumulation_steps": "many"}, "gradient_accumulation_steps"),
        ({"zero_optimization": 3}, "zero_optimization"),
        ({"zero_optimization": {"stage": 4}}, "zero_optimization.stage"),
        ({"optimizer": {"type": "Adam", "params": []}}, "optimizer.params"),
        ({"fp16": {"enabled": "maybe"}}, "fp16.enabled"),
        ({"zero_overlay": {"reduce_rings": True}}, "zero_overlay.reduce_rings"),
    ],
)
def test_names_a_bad_value(config, named):
    with pytest.raises(CompareError, match=named):
        fit(config)


def test_quoted_values_mean_what_they_do_to_deepspeed():
    config, _ = fit({"fp16": {"enabled": "false"}, "bf16": {"enabled": "True"}, "zero_optimization": {"stage": "3"}})
    assert (config["fp16"], config["bf16"]) == ({"enabled": False}, {"enabled": True})
    assert config["zero_optimization"] == {"stage": 3}
