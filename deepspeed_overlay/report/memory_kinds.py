"""Tells what an allocation is for, by the innermost function of ZeRO that was running when it was made."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from .snapshot_reader import Allocation

GATHERED, GRADIENTS, PENDING, REST = KINDS = ("gathered_weights", "gradient_buffers", "freed_not_reusable", "rest")

_IN_BACKWARD = "made by autograd"

# Patterns for "file:function". Recordings outlive releases, so the names that our files have had stay here.
_MAKERS = {
    GATHERED: (
        r"partition_parameters:(\w*all_?gather\w*|wait)|(weight_gather|event_release/gather|zero3/all_gather):.*"
    ),
    GRADIENTS: (
        r"(buffer_ring|ring_reduction|gradient_release|coalesced_collectives):.*"
        r"|(reduce_ring/\w+|event_release/gradients|zero12/\w+|zero3/(gradients|reduce_scatter)):.*"
        r"|stage_1_and_2:(backward|setup_buckets|\w*reduc\w*|average_tensor|\w*grad\w*_(partition|tensors|accum)\w*"
        r"|copy_grads_in_partition)"
        r"|stage3:(_setup_for_real_optimizer|\w*ipg\w*|__avg_scatter\w*|partition_grads)"
    ),
    _IN_BACKWARD: r"linear:backward|((event_release/)?lean_|zero3/)linear:_gradients",
}
_ZERO_FILE = re.compile(r"deepspeed(_overlay)?/(runtime/(zero|comm)/|(?=fixes/))(fixes/)?(?P<file>[\w/]+)\.py$")


def kinds_of(allocations: Sequence[Allocation]) -> list[str]:
    """What autograd allocates counts as a gradient buffer if it has the size of a gathered weight."""
    kinds = [_by_stack(allocation.frames) for allocation in allocations]
    weight_sizes = {allocation.size for allocation, kind in zip(allocations, kinds, strict=True) if kind == GATHERED}
    return [
        kind if kind != _IN_BACKWARD else GRADIENTS if allocation.made and allocation.size in weight_sizes else REST
        for allocation, kind in zip(allocations, kinds, strict=True)
    ]


def _by_stack(frames: Sequence[dict[str, Any]]) -> str:
    in_python = False
    for frame in frames:
        filename, name = str(frame.get("filename")), str(frame.get("name"))
        if kind := _by_function(filename, name):
            return kind
        in_python = in_python or filename.endswith(".py")
    return REST if in_python else _IN_BACKWARD  # autograd's threads have no Python stack


@functools.cache
def _by_function(filename: str, name: str) -> str | None:
    match = _ZERO_FILE.search(filename.replace("\\", "/"))
    if not match or name.startswith("<"):  # a comprehension belongs to the function around it
        return None
    return next((kind for kind, pattern in _MAKERS.items() if re.fullmatch(pattern, f"{match['file']}:{name}")), REST)
