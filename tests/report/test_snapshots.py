"""Constructed snapshots, with answers worked out by hand."""

import traceback

import pytest
import torch
from harness.constructed import frames, write_snapshot
from harness.subject import mechanism
from torch.utils._python_dispatch import TorchDispatchMode

ZERO = "lib/deepspeed/runtime/zero"
IN_FORWARD = ("model.py:forward", "lib/deepspeed/runtime/engine.py:forward")
GATHER = frames("lib/deepspeed/utils/nvtx.py:wrapped_fn", f"{ZERO}/partition_parameters.py:_all_gather_dtype")
BUCKET = frames(f"{ZERO}/stage3.py:_setup_for_real_optimizer", f"{ZERO}/stage3.py:__init__")
SHARDS = frames(f"{ZERO}/stage3.py:_create_fp32_partitions", f"{ZERO}/stage3.py:_setup_for_real_optimizer")


def test_the_peak_and_the_lives(report, tmp_path):
    history = [
        (0, "alloc", 1, 100, GATHER),
        (1, "alloc", 2, 200, GATHER),
        (2, "free_requested", 1, 100, GATHER),
        (3, "alloc", 3, 7, frames(*IN_FORWARD)),
        (4, "alloc", 4, 200, frames(f"{ZERO}/linear.py:backward")),  # the size of a weight
        (5, "alloc", 5, 9, frames("??:??")),  # an activation's gradient
        (10, "free_completed", 1, 100, GATHER),
        (11, "alloc", 1, 50, frames(*IN_FORWARD)),  # the address is used again
        (21, "free_requested", 2, 200, GATHER),
        (21, "free_completed", 2, 200, GATHER),
        (22, "free_requested", 6, 30, frames(*IN_FORWARD)),  # from before the history
        (22, "free_completed", 6, 30, frames(*IN_FORWARD)),
    ]
    resident = [(7, 1000, BUCKET), (8, 4000, SHARDS), (3, 7, frames(*IN_FORWARD))]
    memory = report(write_snapshot(tmp_path / "any name", history, resident), "--json")["memory"]
    parts = {"gathered_weights": 200, "gradient_buffers": 1200, "freed_not_reusable": 100, "rest": 4046}
    assert (memory["peak_bytes"], memory["bytes_at_peak"]) == (5546, parts)
    assert memory["most_gathered_bytes"] == 300
    assert memory["gathered_life_ms"] == pytest.approx({"median": 15, "longest": 20})


def test_gradients_of_the_fixes_linear_function(report, tmp_path):
    """The stacks are those of a real backward, so that they follow the source."""
    stacks = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mm.default:
                stacks.append(frames(*(f"{f.filename}:{f.name}" for f in reversed(traceback.extract_stack()))))
            return func(*args, **(kwargs or {}))

    x, weight = torch.ones(2, 3, requires_grad=True), torch.ones(4, 3, requires_grad=True)
    loss = mechanism("zero3.linear").lean_linear(x, weight, None).sum()
    with Products():
        loss.backward()
    of_x, of_weight = stacks
    history = [(0, "alloc", 1, 48, GATHER), (1, "alloc", 2, 24, of_x), (2, "alloc", 3, 48, of_weight)]
    parts = report(write_snapshot(tmp_path / "s", history), "--json")["memory"]["bytes_at_peak"]
    assert (parts["gradient_buffers"], parts["rest"]) == (48, 24)


def test_a_peak_before_the_first_event(report, tmp_path):
    history = [(0, "free_requested", 1, 100, GATHER), (0, "free_completed", 1, 100, GATHER)]
    memory = report(write_snapshot(tmp_path / "s", history), "--json")["memory"]
    assert memory["bytes_at_peak"]["gathered_weights"] == memory["peak_bytes"] == 100


def test_of_several_ranks_the_highest_is_shown(report, tmp_path):
    for name, size in (("a", 1), ("b", 3), ("c", 2)):
        write_snapshot(tmp_path / name, [(0, "alloc", 1, size, GATHER)])
    assert report(tmp_path, "--json")["memory"]["file"] == "b"


def test_no_stacks(report, tmp_path):
    assert "has no stacks" in report(write_snapshot(tmp_path / "s", [(0, "alloc", 1, 5, [])]))
