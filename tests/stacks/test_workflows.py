"""Each workflow gives stock's losses, evaluations, tokens, weights and optimizer state, bit for bit."""

import pytest
from harness.stacks.expectations import training_records
from harness.stacks.inputs import DTYPE
from harness.stacks.loop_workflows import NEW_TOKENS
from harness.stacks.plan import SYSTEMS
from harness.stacks.records import digest
from safetensors.torch import load_file

stages = pytest.mark.parametrize("stage", [2, 3])


@pytest.fixture(scope="module")
def initial(runs):
    return {name: digest(weight.to(DTYPE)) for name, weight in load_file(runs.model / "model.safetensors").items()}


def same_on_both(runs, workflow, stage):
    stock, fixed = (training_records(runs, system, workflow, stage) for system in SYSTEMS)
    if workflow.endswith("dpo"):  # TRL shards the reference model only under ZeRO-3
        for on_stock, with_fixes in zip(stock, fixed, strict=True):
            assert on_stock.pop("reference_fixes") == []
            assert with_fixes.pop("reference_fixes") == (["module_hooks"] if stage == 3 else [])
    for on_stock, with_fixes in zip(stock, fixed, strict=True):
        assert with_fixes == on_stock
    assert fixed[0]["weights"] == fixed[1]["weights"]
    return fixed[0]


def assert_trained(record, initial):
    matrices = [name for name in initial if name.endswith(("c_attn.weight", "c_proj.weight", "wte.weight"))]
    assert matrices and not [name for name in matrices if record["weights"][name] == initial[name]]


def test_every_launcher_exits_cleanly(runs):
    assert runs.exit_codes == dict.fromkeys(runs.exit_codes, 0)


@stages
@pytest.mark.parametrize("workflow", ["trainer", "budgeted_trainer", "own_loop"])
def test_full_training(runs, initial, workflow, stage):
    assert_trained(same_on_both(runs, workflow, stage), initial)


@stages
def test_lora_with_checkpointing(runs, initial, stage):
    record = same_on_both(runs, "lora", stage)
    assert all(record["checkpointing"]) and all(record["gradient_norms"])
    assert {weight for name, weight in record["weights"].items() if "lora_" not in name} == set(initial.values())
    from_zero = [weight for name, weight in record["weights"].items() if "lora_B" in name]
    assert len(set(from_zero)) == len(record["checkpointing"]), "adapters that began alike still are"


@stages
def test_dpo_with_a_reference_model(runs, initial, stage):
    record = same_on_both(runs, "dpo", stage)
    assert_trained(record, initial)
    assert record["reference"] == initial


def test_dpo_with_a_head_that_is_never_called(runs, initial):
    record = same_on_both(runs, "untied_dpo", 3)
    assert_trained(record, initial)
    assert set(record["weights"]) - set(initial) == {"lm_head.weight"}


def test_generation_between_steps(runs, initial):
    record = same_on_both(runs, "generation", 3)
    assert_trained(record, initial)
    assert [sample["hooked"] for sample in record["evaluations"]] == [False, True, False]
    assert {len(row) for sample in record["evaluations"] for row in sample["tokens"]} == {NEW_TOKENS}
