# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets the ranks act together on what one of them has seen the script do.

Note [Poll or muster]
    A hook, a read or a write may happen on one rank alone, and the answer to it changes the collectives. Where every
    rank is sure to come, they poll, with a collective. Elsewhere a collective could hang, so a rank with news musters
    the others through the rendezvous store. If all come with the same news, they act at once. If not, nobody acts
    before the next poll.
"""

import contextlib
import functools
import hashlib
import json
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from .rank_check import rendezvous_store
from .settings import BLOCK
from .streams import Stream, switched_to
from .torch_private import count_collectives_in
from .wait_clock import Cause, waits_for

MUSTER_SECONDS = 15.0
_MOST_SHARED = 32  # values at a time, however many ranks there are


def new_name() -> int:
    return secrets.randbits(62)


class Consensus:
    def __init__(self, group: Any, stream: Stream = None) -> None:
        """Each collective makes the host wait for all that is queued on ``stream``, or else on the current one."""
        self.group = group
        self._stream = stream
        self._round = 0  # random, so that no other engine, or earlier attempt at the job, has used its keys
        self._musters = 0
        self._gave_up = False
        self._latest: torch.Tensor | None = None

    def poll(self, *news: Collection[int]) -> list[set[int]]:
        """For each collection of numbers from 0 up, those that any rank has in it."""
        name, *largest = self._max([new_name(), *(max(own, default=-1) for own in news)])
        self.begin_round(name)
        return [self._union(own, top) for own, top in zip(news, largest, strict=True)]

    def begin_round(self, name: int) -> None:
        """All ranks have met, and ``name`` is the greatest ``new_name()`` among them."""
        self._round, self._musters, self._gave_up = name, 0, False

    def union(self, own: Collection[int]) -> set[int]:
        return self._union(own, self._max([max(own, default=-1)])[0])

    def intersection(self, own: Collection[int]) -> set[int]:
        anywhere = self.union(own)
        return anywhere - self.union(anywhere.difference(own))

    def extremes(self, numbers: Sequence[int]) -> tuple[list[int], list[int]]:
        """The least of each on any rank, and the greatest."""
        return _least_and_most(self._max(_with_negatives(numbers)))

    def begin_extremes(self, numbers: Sequence[int]) -> Callable[[], tuple[list[int], list[int]]]:
        """Makes this rank's part of ``extremes``. Only a call of the result waits for the others."""
        with self._on_its_stream():
            tensor = self._on_device(_with_negatives(numbers), torch.int64)
            work = dist.all_reduce(tensor, op=dist.ReduceOp.MAX, group=self.group, async_op=True)
        return functools.partial(self._end_extremes, tensor, work)

    def differs(self, number: int) -> bool:
        least, most = self.extremes([number])
        return least != most

    def of_each_rank(self, number: int) -> list[int]:
        """For a number from 0 up."""
        own = dist.get_rank(self.group)
        return self._max([number * (rank == own) for rank in range(dist.get_world_size(self.group))])

    def share(self, value: Any) -> tuple[list[Any], bool]:
        """The ranks' values other than None, each once and as JSON gives it back, and whether all had the same."""
        text = json.dumps(value).encode()
        digest = 0 if value is None else 1 + int.from_bytes(hashlib.sha256(text).digest()[:7], "big")
        (least,), (elected,) = self.extremes([digest])
        if least == elected:
            return [json.loads(text)] if digest else [], True
        values: list[Any] = []
        while elected and len(values) < _MOST_SHARED:
            own = text if digest == elected else b""
            own = own.ljust(self._max([len(own)])[0], b"\0")
            values.append(json.loads(bytes(self._max(list(own), torch.uint8))))
            (elected,) = self._max([digest if digest < elected else 0])
        return values, False

    def least(self, numbers: list[int]) -> list[int]:
        """The least of each on any rank. Like a poll, it takes them all."""
        return [-number for number in self._max([-number for number in numbers])]

    def muster(self, topic: str) -> bool:
        """Whether all ranks come with this ``topic``, which must tell where they stand among their collectives."""
        if (store := rendezvous_store()) is None:
            return True
        if self._gave_up or not self._round:
            return False
        counts = count_collectives_in(
            self.group
        )  # the host runs past the script's own, so ranks could meet across one
        key, began = f"{BLOCK}/muster/{self._round}/{self._musters}/{counts}/{topic}", time.monotonic()
        complete = store.add(f"{key}/present", 1) == dist.get_world_size(self.group)
        while not complete and not store.check([key]) and (waited := time.monotonic() - began) < MUSTER_SECONDS:
            time.sleep(0.001 + waited / 10)
        self._gave_up = store.compare_set(key, "", "yes" if complete else "no") != b"yes"  # the first verdict holds
        self._musters += not self._gave_up
        return not self._gave_up

    def _end_extremes(self, tensor: torch.Tensor, work: Any) -> tuple[list[int], list[int]]:
        with self._on_its_stream():
            work.wait()
            return _least_and_most(tensor.tolist())

    def _union(self, own: Collection[int], top: int) -> set[int]:
        present = [0] * (top + 1)
        for number in own:
            present[number] = 1
        below = self._max(present[:top], torch.uint8) if top > 0 else []
        return {number for number, found in enumerate([*below, top >= 0]) if found}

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
