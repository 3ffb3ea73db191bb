"""Allocations are told apart by our file names, in recordings of any release and of either route."""

from pathlib import Path

import pytest

import deepspeed_overlay
from deepspeed_overlay.report.memory_kinds import _IN_BACKWARD, GATHERED, GRADIENTS, REST, _by_stack

TODAY = {
    "zero3/all_gather:_allocate": GATHERED,
    "zero3/reduce_scatter:_reduce_scatter": GRADIENTS,
    "zero3/linear:_gradients": _IN_BACKWARD,
    "zero3/linear:forward": REST,
    "guards/shard_writes:_read": REST,
    "zero12/averaging:before": GRADIENTS,
    "zero12/bucket_sender:_pack": GRADIENTS,
}
EARLIER_FIXES = {
    "reduce_ring/buffer_ring:_allocate": GRADIENTS,
    "reduce_ring/reduction:make_room": GRADIENTS,
    "event_release/gather:_allocate": GATHERED,
    "event_release/gradients:_reduce_scatter": GRADIENTS,
    "event_release/lean_linear:_gradients": _IN_BACKWARD,
    "event_release/lean_linear:forward": REST,
    "event_release/shard_watch:_read": REST,
    "reduce_ring/averaging:before": GRADIENTS,
    "reduce_ring/wire:_pack": GRADIENTS,
}
EARLIER = {
    "weight_gather:start": GATHERED,
    "gradient_release:_reduce_scatter": GRADIENTS,
    "lean_linear:_gradients": _IN_BACKWARD,
    "buffer_ring:_allocate": GRADIENTS,
    "ring_reduction:make_room": GRADIENTS,
}


def kind_of(folder, place):
    file, function = place.split(":")
    return _by_stack([{"filename": f"/site-packages/{folder}/{file}.py", "name": function}])


@pytest.mark.parametrize("folder", ["deepspeed_overlay/fixes", "deepspeed/runtime/zero/fixes"])
def test_todays_files(folder):
    assert {place: kind_of(folder, place) for place in TODAY} == TODAY
    for file, function in (place.split(":") for place in TODAY):
        assert f"def {function}(" in (Path(deepspeed_overlay.__file__).parent / f"fixes/{file}.py").read_text()


@pytest.mark.parametrize("folder", ["deepspeed_overlay/runtime/zero", "deepspeed/runtime/zero"])
def test_earlier_releases_files(folder):
    assert {place: kind_of(folder, place) for place in EARLIER} == EARLIER


@pytest.mark.parametrize("folder", ["deepspeed_overlay/fixes", "deepspeed/runtime/zero/fixes"])
def test_earlier_releases_files_among_the_fixes(folder):
    assert {place: kind_of(folder, place) for place in EARLIER_FIXES} == EARLIER_FIXES
