"""The patch check finds each broken rule, and the generator finds each file that a seam needs."""

import pytest

from scripts.dev.patches.check import broken_rules
from scripts.dev.patches.generate import C10D, FIXES, fix_files, imported_fixes
from scripts.dev.patches.tree import SeriesError

ENGINE = "deepspeed/runtime/engine.py"
HEADER = ["# SPDX-License-Identifier: Apache-2.0", "", "# DeepSpeed Team"]


@pytest.mark.parametrize(
    "line",
    [
        "torch.distributed.barrier()",
        "torch.cuda.Event()",
        "tensor.cuda()  #ignore-cuda",
        "if tensor.is_cuda:",
        "sys.excepthook = explain",
        "caller = sys._getframe(1)",
        "inspect.stack()",
        "stream.wait_event(event)",
        "import deepspeed_overlay",
    ],
)
def test_refused_line(line):
    (problem,) = broken_rules(ENGINE, [line], is_new=False)
    assert line in problem


@pytest.mark.parametrize(
    "path, line",
    [
        (C10D, "torch.distributed.get_rank()"),
        (f"{FIXES}/new.py", "import torch.distributed.nn"),
        (f"{FIXES}/new.py", "torch.cuda.OutOfMemoryError  #ignore-cuda"),
        (f"{FIXES}/new.py", "stream.wait_event(event)"),
    ],
)
def test_allowed_line(path, line):
    assert not list(broken_rules(path, [*HEADER, line], is_new=True))


def test_new_file_needs_the_whole_header():
    (problem,) = broken_rules(f"{FIXES}/new.py", HEADER[:1], is_new=True)
    assert "DeepSpeed Team" in problem


def test_import_loads_the_module_and_its_packages():
    found = imported_fixes(f"{FIXES}/repairs/new.py", "from ..common import streams", fix_files())
    assert set(found) == {f"{FIXES}/__init__.py", f"{FIXES}/common/__init__.py", f"{FIXES}/common/streams.py"}


def test_seam_that_imports_a_renamed_module():
    with pytest.raises(SeriesError, match="engine.py:1 imports .*gone"):
        list(imported_fixes(ENGINE, "from deepspeed.runtime.zero.fixes.common.gone import name", fix_files()))
