# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The one way in which running ranks agree: an all-reduce of a few integers, of which every rank learns the greatest.

Only the check at the start of a job and the search for a deadlock go through the rendezvous store instead. They
concern ranks that may never join a collective.

Note [Memory for the metadata]
    A metadata all-reduce doesn't wait for compute. So it must not allocate on ZeRO-1/2's reduction stream, where it
    could be given the memory of a gradient that compute has yet to read. It keeps one buffer instead, and waits for
    compute only when that has to grow.
"""

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from .c10d import all_gather_objects, blocks_the_host
from .streams import Event, Stream, current_stream, record_event, switched_to
from .wait_clock import Cause, waits_for


def digest(value: Hashable) -> int:
    """A number above 0. Python hashes integers, and tuples and sets of them, alike in every process."""
    return 1 + hash(value) % 2**61


def with_negatives(numbers: Sequence[int]) -> list[int]:
    """The numbers to send so that the all-reduce finds the least of each as well."""
    return [*numbers, *(-number for number in numbers)]


def least_and_most(greatest: list[int]) -> tuple[list[int], list[int]]:
    """Reads the result of an all-reduce of ``with_negatives``."""
    half = len(greatest) // 2
    return [-number for number in greatest[half:]], greatest[:half]


class PendingMax(NamedTuple):
    """An all-reduce that this rank has launched, and whose result the host reads when it needs it."""

    on_host: torch.Tensor
    arrived: Event  # None on a CPU, where the launch has waited

    def is_done(self) -> bool:
        return self.arrived is None or bool(self.arrived.query())

    @waits_for(Cause.RANKS)
    def result(self) -> list[int]:
        if self.arrived is not None:
            self.arrived.synchronize()
        return self.on_host.tolist()


class AsyncMax(NamedTuple):
    """As ``PendingMax``, for a backend on which ``async_op=False`` would make the host wait."""

    on_device: torch.Tensor
    stream: Stream
    work: Any

    def is_done(self) -> bool:
        """DeepSpeed wraps the work in a ``StagedWork`` if it takes a device's tensor through the host."""
        return bool(getattr(self.work, "work", self.work).is_completed())

    def result(self) -> list[int]:
        with _on(self.stream):
            self.work.wait()
            return self.on_device.tolist()


class RankSync:
    """The metadata collectives of one process group. Every rank must make the same calls, in the same order."""

    def __init__(self, group: Any, stream: Stream = None) -> None:
        """The all-reduces queue behind whatever is on ``stream``, or else on the current one."""
        self.group = group
        self._stream = stream
        self._device = torch.device(get_accelerator().current_device_name())
        self._memory = self._allocate(512)  # so the first all-reduces find room even on a full device

    @waits_for(Cause.RANKS)
    def start_max(self, numbers: Sequence[int], dtype: torch.dtype = torch.int64) -> PendingMax:
        """The stream waits for the other ranks. On a CPU the host does."""
        if len(self._memory) < (nbytes := len(numbers) * dtype.itemsize):
            self._memory = self._allocate(2 * nbytes)
        with _on(self._stream):
            on_host = self._on_host(numbers, dtype)
            on_device = self._memory[:nbytes].view(dtype).copy_(on_host, non_blocking=True)
            dist.all_reduce(on_device, op=dist.ReduceOp.MAX, group=self.group)
            on_host.copy_(on_device, non_blocking=True)
            has_streams = not get_accelerator().is_synchronized_device()
            return PendingMax(on_host, record_event(current_stream()) if has_streams else None)

    def start_polled_max(self, numbers: Sequence[int]) -> PendingMax | AsyncMax:
        """As ``start_max``, but the host waits on no backend, so that this rank can go on if the others never join.

        On NCCL, ``async_op=False`` holds up only this stream, and from torch 2.8 runs at its high priority. With
        ``async_op=True`` the call would run on NCCL's own stream, and get no turn during the LM head's product.
        """
        if not self._blocks_the_host:
            return self.start_max(numbers)
        # The call may stay unread, and so has memory of its own. No other stream may use what this one allocates.
        with _on(self._stream):
            on_device = torch.empty(len(numbers), dtype=torch.int64, device=self._device)
            on_device.copy_(self._on_host(numbers, torch.int64), non_blocking=True)
            work = dist.all_reduce(on_device, op=dist.ReduceOp.MAX, group=self.group, async_op=True)
        return AsyncMax(on_device, self._stream, work)

    def max(self, numbers: Sequence[int], dtype: torch.dtype = torch.int64) -> list[int]:
        return self.start_max(numbers, dtype).result()

    def min(self, numbers: Sequence[int]) -> list[int]:
        return [-number for number in self.max([-number for number in numbers])]

    def differs(self, number: int) -> bool:
        least, most = least_and_most(self.max(with_negatives([number])))
        return least != most

    def union(self, own: Collection[int]) -> set[int]:
        """The numbers, from 0 up, that any rank has in ``own``."""
        top, negated_bottom = self.max([max(own, default=-1), -min(own, default=2**62)])
        if top < 0:
            return set()
        between, own = range(1 - negated_bottom, top), set(own)
        present = self.max([number in own for number in between], torch.uint8) if between else []
        return {-negated_bottom, top, *itertools.compress(between, present)}

    def intersection(self, own: Collection[int]) -> set[int]:
        anywhere = self.union(own)
        return anywhere - self.union(anywhere.difference(own))

    def of_each_rank(self, number: int) -> list[int]:
        """Every rank's ``number``, which must not be negative."""
        own = dist.get_rank(self.group)
        return self.max([number * (rank == own) for rank in range(dist.get_world_size(self.group))])

    def share(self, value: Any) -> tuple[list[Any], bool]:
        """The ranks' values other than None, each once and as JSON gives it back, and whether all had the same."""
        text = json.dumps(value)
        if not self.differs(int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "big")):
            return [] if value is None else [json.loads(text)], True
        with _on(self._stream):
            texts = all_gather_objects(text, self.group)
        return [json.loads(text) for text in dict.fromkeys(texts) if text != "null"], False

    @functools.cached_property
    def _blocks_the_host(self) -> bool:
        return blocks_the_host(self.group, self._device)

    def _on_host(self, numbers: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Pinned, so that copying them doesn't make the host wait."""
        return torch.tensor(numbers, dtype=dtype, device="cpu", pin_memory=self._device.type == "cuda")

    def _allocate(self, nbytes: int) -> torch.Tensor:
        """See Note [Memory for the metadata]."""
        if self._stream is not None:
            self._stream.wait_stream(current_stream())
        with _on(self._stream), torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device)


def _on(stream: Stream) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if stream is None else switched_to(stream)
