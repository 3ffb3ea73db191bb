# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides which ZeRO-3 gradients share a collective.

A large gradient travels from where it lies, in one launch with the others of its module or group. Small ones wait
until there are enough, and are copied into one message.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

_by_id = operator.attrgetter("ds_id")


@dataclass(slots=True)
class Launch:
    """A bucket of gradients that one collective reduces."""

    dtype: torch.dtype
    copied: bool
    due: int = 0  # how many steps come before it
    params: list[Any] = field(default_factory=list)
    size: int = 0  # in elements if it is copied, and else in bytes

    @property
    def ids(self) -> list[int]:
        return list(map(_by_id, self.params))


@dataclass(frozen=True)
class Packer:
    """The rules by which gradients are packed into buckets, from their sizes and dtypes."""

    dtype_of: Callable[[Any], torch.dtype]
    batch_numel: int  # a smaller gradient is copied, and a message of those is full at this size
    launch_bytes: int

    def pack(self, by_step: Sequence[Sequence[Any]]) -> list[Launch]:
        """For the weights whose gradients are ready before each step, and last those after all. In order."""
        launches: list[Launch] = []
        batches: dict[torch.dtype, Launch] = {}

        def flush(dtype: torch.dtype, due: int) -> None:
            batch = batches.pop(dtype)
            batch.due = due
            batch.params.sort(key=_by_id)
            launches.append(batch)

        for due, params in enumerate(by_step):
            large: list[Launch] = []
            for param in sorted(params, key=_by_id):
                dtype = self.dtype_of(param)
                if param.ds_numel >= self.batch_numel:
                    nbytes = param.ds_numel * param.dtype.itemsize
                    if not large or large[-1].size + nbytes > self.launch_bytes or not _joins(large[-1], param, dtype):
                        large.append(Launch(dtype, copied=False, due=due))
                    large[-1].params.append(param)
                    large[-1].size += nbytes
                    continue
                if dtype in batches and not _joins(batches[dtype], param, dtype):
                    flush(dtype, due)
                batch = batches.setdefault(dtype, Launch(dtype, copied=True))
                batch.params.append(param)
                batch.size += param.ds_numel
                if batch.size >= self.batch_numel:
                    flush(dtype, due)
            launches += large
        for dtype in list(batches):
            flush(dtype, len(by_step) - 1)
        return launches

    def worth_sending(self, params: Sequence[Any]) -> list[Any]:
        """Those that wouldn't wait for more."""
        small = sum(param.ds_numel for param in params if param.ds_numel < self.batch_numel)
        return [param for param in params if max(param.ds_numel, small) >= self.batch_numel]


def _joins(launch: Launch, param: Any, dtype: torch.dtype) -> bool:
    """A weight comes twice if two checkpointed segments share it."""
    alike = dtype is launch.dtype and param.ds_process_group is launch.params[0].ds_process_group
    return alike and not any(other is param for other in launch.params)
