"""The overlay changes all that it means to, once, or nothing."""

import json
import re
from pathlib import Path

import deepspeed
import pytest
from harness.processes import HOOK, other_release, overlay_route, patches_route, python

from deepspeed_overlay.activation import SUPPORTED_VERSIONS
from deepspeed_overlay.compat.footing import FOOTING

NOTHING = {"changed": [], "error": None, "stderr": ""}
SUPPORTED = f"supported: 0.15.4, and 0.16.4 to {SUPPORTED_VERSIONS[-1]}"


@pytest.fixture(scope="module")
def probe():
    run = python("-m", "harness.probes.activation")
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


def assert_refused(trial, version):
    assert trial["hook"]["changed"] == trial["enable"]["changed"] == []
    assert trial["hook"]["error"] is None
    (warning,) = trial["hook"]["stderr"].splitlines()
    for message in (warning, trial["enable"]["error"]):
        assert f"found DeepSpeed {version}" in message and SUPPORTED in message


@overlay_route
def test_enable_is_idempotent(probe):
    assert probe["first"]["changed"] and probe["first"]["error"] is None
    assert probe["second"] == NOTHING


def test_switched_off_is_exactly_stock_and_silent(probe):
    assert probe["switched_off"] == {"hook": NOTHING, "enable": NOTHING}


@overlay_route
def test_another_version_is_left_alone(probe):
    assert_refused(probe["other_version"], "0.1.2")


@overlay_route
@pytest.mark.parametrize("build", ["local_build", "newer"])
def test_an_unchanged_source_is_fixed_under_another_version(probe, build):
    assert probe[build]["hook"] == probe["first"]


@overlay_route
def test_a_fix_that_lacks_a_method_sets_none_of_its_seams(probe):
    """Nor is any other fix left with only some."""
    assert len(probe["lacking"]) > 30
    for method, trial in probe["lacking"].items():
        assert trial["left_out"] and all(method.rpartition(".")[2] in why for why in trial["left_out"].values())
        standing = " ".join(fix for fix in FOOTING if fix not in trial["left_out"])
        assert trial["changed"] == probe["only"][standing], method


@overlay_route
def test_every_method_that_a_fix_wraps_is_in_its_footing(probe):
    for fix, members in FOOTING.items():
        wrapped = {name.rpartition(".")[2] for name, trial in probe["lacking"].items() if fix in trial["left_out"]}
        listed = {member.name.rpartition(".")[2] for member in members}
        passes_all_on = {"__init__"}
        assert {re.sub(r"^_\w+?(?=__[a-z])", "", name) for name in wrapped} - passes_all_on <= listed


@pytest.mark.parametrize(("variables", "warnings"), [({}, 1), ({"LOCAL_RANK": "1"}, 0), ({"DS_OVERLAY": "0"}, 0)])
def test_hook_warns_once_and_lets_the_import_succeed(tmp_path, variables, warnings):
    script = HOOK + HOOK + "import deepspeed; import deepspeed; print(deepspeed.__version__)"
    run = python("-c", script, first_on_path=other_release(tmp_path, "0.1.2"), **variables)
    assert run.stdout == "0.1.2\n"
    assert len(run.stderr.splitlines()) == run.stderr.count("found DeepSpeed 0.1.2") == warnings


def test_an_unknown_switch_stops_the_import_on_every_rank():
    run = python("-c", HOOK + "import deepspeed; print('imported')", DS_OVERLAY="required", LOCAL_RANK="1")
    assert run.returncode == 1 and "imported" not in run.stdout
    assert run.stderr.splitlines()[-1].startswith("ValueError: DS_OVERLAY='required' is neither on")


def test_an_unknown_switch_is_nothing_to_a_process_without_deepspeed():
    script = HOOK + "import torch.distributed.checkpoint.state_dict, accelerate.utils.dataclasses; print('imported')"
    run = python("-c", script, DS_OVERLAY="required")
    assert (run.returncode, run.stdout) == (0, "imported\n") and "DS_OVERLAY" not in run.stderr


@patches_route
def test_an_unknown_switch_stops_a_patched_tree_as_it_reads_the_config():
    script = "from deepspeed.runtime.config import DeepSpeedConfig; DeepSpeedConfig({'train_batch_size': 1})"
    run = python("-c", script, DS_OVERLAY="required")
    assert run.returncode == 1 and "ValueError: DS_OVERLAY='required' is neither on" in run.stderr


def test_hook_imports_nothing_heavy():
    run = python("-c", HOOK + "import sys; print(*sys.modules)")
    assert "deepspeed_overlay.import_hook" in run.stdout.split()
    assert not {"torch", "deepspeed", "deepspeed_overlay.activation"} & set(run.stdout.split())


@patches_route
def test_overlay_stands_down_on_a_patched_tree(probe):
    assert probe["first"] == NOTHING
    assert probe["other_version"] == {"hook": NOTHING, "enable": NOTHING}


@patches_route
def test_patched_tree_never_imports_the_overlay():
    imports = re.compile(rb"(from|import|import_module\()\s*['\"]?deepspeed_overlay")
    sources = list(Path(deepspeed.__file__).parent.rglob("*.py"))
    assert sources and not [source for source in sources if imports.search(source.read_bytes())]
    script = (
        "import sys; sys.modules['deepspeed_overlay'] = None\n"
        "from deepspeed.runtime.config import DeepSpeedConfig\n"
        "print(type(DeepSpeedConfig({'train_batch_size': 1}).zero_overlay).__module__)"
    )
    run = python("-c", script)
    assert run.stdout.endswith("deepspeed.runtime.zero.fixes.common.config\n"), run.stderr
