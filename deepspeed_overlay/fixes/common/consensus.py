# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets the ranks act together on what one of them has seen the script do.

Note [Poll or muster]
    A hook, a read or a write may happen on one rank alone, and the answer to it changes the collectives. Where every
    rank is sure to come, they poll, with a collective. Elsewhere a collective could hang, so a rank with news musters
    the others through the rendezvous store. If all come with the same news, they act at once. If not, nobody acts
    before the next poll.
"""

import secrets
import time
from collections.abc import Collection
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from .rank_check import rendezvous_store
from .settings import BLOCK

MUSTER_SECONDS = 15.0


class Consensus:
    def __init__(self, group: Any) -> None:
        self._group = group
        self._round = 0  # random, so that no other engine, or earlier attempt at the job, has used its keys
        self._musters = 0
        self._gave_up = False

    def poll(self, *news: Collection[int]) -> list[set[int]]:
        """For each collection of numbers from 0 up, those that any rank has in it."""
        self._round, *largest = self._max([secrets.randbits(62), *(max(own, default=-1) for own in news)])
        self._musters, self._gave_up = 0, False
        return [self._union(own, top) for own, top in zip(news, largest, strict=True)]

    def least(self, numbers: list[int]) -> list[int]:
        """The least of each on any rank. Like a poll, it takes them all."""
        return [-number for number in self._max([-number for number in numbers])]

    def muster(self, topic: str) -> bool:
        """Whether all ranks come with this ``topic``, which must tell where they stand among their collectives."""
        if (store := rendezvous_store()) is None:
            return True
        if self._gave_up or not self._round:
            return False
        key, began = f"{BLOCK}/muster/{self._round}/{self._musters}/{topic}", time.monotonic()
        complete = store.add(f"{key}/present", 1) == dist.get_world_size(self._group)
        while not complete and not store.check([key]) and (waited := time.monotonic() - began) < MUSTER_SECONDS:
            time.sleep(0.001 + waited / 10)
        self._gave_up = store.compare_set(key, "", "yes" if complete else "no") != b"yes"  # the first verdict holds
        self._musters += not self._gave_up
        return not self._gave_up

    def _union(self, own: Collection[int], top: int) -> set[int]:
        below = self._max([number in own for number in range(top)]) if top > 0 else []
        return {number for number, present in enumerate([*below, top >= 0]) if present}

    def _max(self, numbers: list[int]) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64, device=get_accelerator().current_device_name())
        dist.all_reduce(tensor, op=dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()
