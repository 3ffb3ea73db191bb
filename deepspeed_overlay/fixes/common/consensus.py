# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Small all-reduces by which the ranks of a process group learn what any or all of them have seen."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from .c10d import all_gather_objects
from .streams import Stream, switched_to
from .wait_clock import Cause, waits_for


class PendingExtremes(NamedTuple):
    """An all-reduce of the least and the greatest values, which this rank has launched and not yet read."""

    is_done: Callable[[], bool]
    result: Callable[[], tuple[list[int], list[int]]]


class Consensus:
    """The metadata collectives of one process group. Every rank must make the same calls, in the same order."""

    def __init__(self, group: Any, stream: Stream = None) -> None:
        """Each collective makes the host wait for all that is queued on ``stream``, or else on the current one."""
        self.group = group
        self._stream = stream
        self._latest: torch.Tensor | None = None

    def union(self, own: Collection[int]) -> set[int]:
        """The numbers, from 0 up, that any rank has in ``own``."""
        (top,) = self._max([max(own, default=-1)])
        present = [0] * (top + 1)
        for number in own:
            present[number] = 1
        below = self._max(present[:top], torch.uint8) if top > 0 else []
        return {number for number, found in enumerate([*below, top >= 0]) if found}

    def intersection(self, own: Collection[int]) -> set[int]:
        anywhere = self.union(own)
        return anywhere - self.union(anywhere.difference(own))

    def extremes(self, numbers: Sequence[int]) -> tuple[list[int], list[int]]:
        """The least of each on any rank, and the greatest."""
        return _least_and_most(self._max(_with_negatives(numbers)))

    def begin_extremes(self, numbers: Sequence[int]) -> PendingExtremes:
        """Launches this rank's part of ``extremes``, and doesn't wait for the other ranks."""
        with self._on_its_stream():
            tensor = self._on_device(_with_negatives(numbers), torch.int64)
            work = dist.all_reduce(tensor, op=dist.ReduceOp.MAX, group=self.group, async_op=True)
        is_done = getattr(work, "work", work).is_completed  # DeepSpeed wraps one that it takes through the host
        return PendingExtremes(is_done, functools.partial(self._end_extremes, tensor, work))

    def differs(self, number: int) -> bool:
        least, most = self.extremes([number])
        return least != most

    def of_each_rank(self, number: int) -> list[int]:
        """For a number from 0 up."""
        own = dist.get_rank(self.group)
        return self._max([number * (rank == own) for rank in range(dist.get_world_size(self.group))])

    def share(self, value: Any) -> tuple[list[Any], bool]:
        """The ranks' values other than None, each once and as JSON gives it back, and whether all had the same."""
        text = json.dumps(value)
        if not self.differs(int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "big")):
            return [] if value is None else [json.loads(text)], True
        with self._on_its_stream():
            texts = all_gather_objects(text, self.group)
        return [json.loads(text) for text in dict.fromkeys(texts) if text != "null"], False

    def least(self, numbers: list[int]) -> list[int]:
        """The least of each on any rank."""
        return [-number for number in self._max([-number for number in numbers])]

    def _end_extremes(self, tensor: torch.Tensor, work: Any) -> tuple[list[int], list[int]]:
        with self._on_its_stream():
            work.wait()
            return _least_and_most(tensor.tolist())

    @waits_for(Cause.RANKS)
    def _max(self, numbers: list[int], dtype: torch.dtype = torch.int64) -> list[int]:
        with self._on_its_stream():
            tensor = self._on_device(numbers, dtype)
            dist.all_reduce(tensor, op=dist.ReduceOp.MAX, group=self.group)
            return tensor.tolist()

    def _on_its_stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._stream is None else switched_to(self._stream)

    def _on_device(self, numbers: list[int], dtype: torch.dtype) -> torch.Tensor:
        """It is kept, and with it the allocator's segment, so that the next finds room on a full device."""
        self._latest = torch.tensor(numbers, dtype=dtype, device=get_accelerator().current_device_name())
        return self._latest


def _with_negatives(numbers: Sequence[int]) -> list[int]:
    return [*numbers, *(-number for number in numbers)]


def _least_and_most(greatest: list[int]) -> tuple[list[int], list[int]]:
    half = len(greatest) // 2
    return [-number for number in greatest[half:]], greatest[:half]
