"""The overlay changes all that it means to, once, or nothing."""

import json
import re
from pathlib import Path

import deepspeed
import pytest
from harness.processes import HOOK, other_release, overlay_route, patches_route, python

from deepspeed_overlay.activation import SUPPORTED_VERSIONS

NOTHING = {"changed": [], "error": None, "stderr": ""}
SUPPORTED = f"supported: {', '.join(SUPPORTED_VERSIONS)}"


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
def test_a_local_build_of_a_supported_version_is_fixed(probe):
    assert probe["local_build"]["hook"] == probe["first"]


@overlay_route
def test_nothing_is_patched_if_any_seam_lacks_its_method(probe):
    assert probe["lacking"]
    for method, trial in probe["lacking"].items():
        assert method.rpartition(".")[2] in str(trial["enable"]["error"]), method
        assert_refused(trial, deepspeed.__version__)


@pytest.mark.parametrize(("variables", "warnings"), [({}, 1), ({"LOCAL_RANK": "1"}, 0), ({"DS_OVERLAY": "0"}, 0)])
def test_hook_warns_once_and_lets_the_import_succeed(tmp_path, variables, warnings):
    script = HOOK + HOOK + "import deepspeed; import deepspeed; print(deepspeed.__version__)"
    run = python("-c", script, first_on_path=other_release(tmp_path, "0.1.2"), **variables)
    assert run.stdout == "0.1.2\n"
    assert len(run.stderr.splitlines()) == run.stderr.count("found DeepSpeed 0.1.2") == warnings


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
    assert run.stdout.endswith("deepspeed.runtime.zero.fixes.common.settings\n"), run.stderr
