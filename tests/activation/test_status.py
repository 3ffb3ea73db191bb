"""`ds_overlay status` exits 0 only where an unchanged training script would get the fixes."""

import deepspeed
import torch
from harness.processes import HOOK, other_release, overlay_route, python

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
