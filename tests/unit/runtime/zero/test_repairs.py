"""Jobs that stock gets wrong on some releases train as plain torch does. tests/releases runs them on stock."""

import contextlib
import io
import os
from unittest import mock

import pytest
from harness import DistributedTest
from harness.repair_cases import CASES
from harness.subject import PATCHED
from harness.training import on_any_rank


def repairs():
    """The patches have no table of them, and log nothing."""
    if PATCHED:
        return {}
    from deepspeed_overlay.compat.repairs import REPAIRS

    return REPAIRS


class TestRepairs(DistributedTest):
    timeout = 60

    @pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.can_run])
    def test_as_plain_torch(self, name, tmp_path):
        case, log = CASES[name], io.StringIO()
        for repair in repairs().values():
            repair._is_logged = False
        with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"), contextlib.redirect_stdout(log):
            case.run(tmp_path)
        if case.repair in repairs() and case.is_wrong_on_stock:
            lines = log.getvalue().count(f"the repair {case.repair} has taken effect")
            assert on_any_rank(lines == 1) and lines <= 1
