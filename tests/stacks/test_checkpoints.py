"""The Trainer's checkpoints don't depend on the system that wrote them."""

import pytest
import torch
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict
from harness.stacks.expectations import training_records
from harness.stacks.inputs import DTYPE
from harness.stacks.plan import SYSTEMS
from harness.stacks.records import digest
from harness.stacks.trainer_workflows import HALFWAY, STEPS
from safetensors.torch import load_file

pytestmark = pytest.mark.parametrize("stage", [2, 3])


def last_checkpoint(runs, system, stage):
    return runs.folder(system, "trainer", stage) / f"checkpoint-{STEPS}"


def assert_holds(tensors, record):
    assert {name: digest(tensors[name].to(DTYPE)) for name in record["weights"]} == record["weights"]


@pytest.mark.parametrize(("saver", "resumer"), [SYSTEMS, SYSTEMS[::-1]])
def test_resuming_on_the_other_system_ends_as_the_unbroken_run(runs, saver, resumer, stage):
    unbroken = training_records(runs, saver, "trainer", stage)
    for resumed, expected in zip(training_records(runs, resumer, "resume", stage), unbroken, strict=True):
        assert resumed.pop("steps_taken") == list(range(HALFWAY + 1, STEPS + 1))
        assert resumed == expected


def test_saved_model_has_the_final_weights(runs, stage):
    record, _ = training_records(runs, "fixed", "trainer", stage)
    assert_holds(load_file(last_checkpoint(runs, "fixed", stage) / "model.safetensors"), record)


def test_zero_to_fp32_reads_the_same_weights_from_both(runs, stage):
    masters = {}
    for system in SYSTEMS:
        record, _ = training_records(runs, system, "trainer", stage)
        folder = last_checkpoint(runs, system, stage)
        convert_zero_checkpoint_to_fp32_state_dict(str(folder), str(folder / "fp32"))
        tensors = torch.load(folder / "fp32/pytorch_model.bin")
        assert_holds(tensors, record)
        masters[system] = {name: digest(tensor) for name, tensor in tensors.items()}
    assert masters["fixed"] == masters["stock"]
