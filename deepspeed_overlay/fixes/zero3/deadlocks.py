# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tells a ZeRO-3 rank that waits for the next metadata all-reduce whether the other ranks can ever join it.

Note [Proof of a deadlock]
    A rank that has begun a collective which the waiting rank has not begun can't join: it waits for that rank in turn,
    or the two calls have been paired with each other. So a waiting rank posts in the rendezvous store how many
    collectives it has begun in each process group since the last metadata all-reduce. A rank that has begun more
    raises the posted counts, from the stall watch's thread if its main thread is blocked. So does a rank that ends.
    A waiting rank is deadlocked if a posted count is above its own.

    Time decides only when the ranks compare. A rank that is merely late has begun no more than the waiting one, and is
    waited for however long it takes.

Note [Unscheduled all-reduce]
    A rank may want an all-reduce at a point where the script has sent the others to a collective of its own. Launching
    it would pair the two. So the rank first counts itself in the store, and launches once all ranks have done so. A
    rank counts itself if it wants such an all-reduce too, or has launched its next one.
"""

import contextlib
import functools
import json
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from deepspeed.accelerator import get_accelerator

from ..common.c10d import StoreError, group_or_world, own_rank, size_of
from ..common.rank_check import rendezvous_store
from ..common.settings import BLOCK
from ..common.torch_private import collectives_by_group
from ..common.wait_clock import Cause, waits_for

_LOOK_SECONDS = 1.0  # between a waiting rank's looks at the store, since most waits need none
_CPU_PAUSE_SECONDS = 1e-5
_ENDED = 2**62  # the count of a rank that will make no more collectives

_Counts = dict[str, int]  # of collectives, by the name of the process group


@dataclass
class _Origin:
    """The last metadata all-reduce, from whose launch every rank counts."""

    token: int = 0  # random, and the same on every rank, so that it matches nothing that an earlier job has posted
    counts: _Counts = field(default_factory=dict)


class DeadlockCheck:
    """This rank's position among its collectives, and its side of Note [Proof of a deadlock]."""

    def __init__(self, group: Any) -> None:
        self._store = rendezvous_store()
        self._ranks = size_of(group)
        self._lock = threading.Lock()  # the stall watch's thread calls ``answer``
        # On a GPU the device idles until this rank goes on, so it spins as CUDA's waits do. A CPU needs its cores.
        is_on_a_cpu = get_accelerator().device_name() == "cpu"
        self._give_way = functools.partial(time.sleep, _CPU_PAUSE_SECONDS) if is_on_a_cpu else os.sched_yield
        self._origin = _Origin()
        self._at_launch: _Counts | None = None  # set while this rank's part in an all-reduce is launched and unread
        self._counted_at: str | None = None  # the store's key, once counted. See Note [Unscheduled all-reduce].
        self._last_was_unscheduled = False
        if self._store is not None:
            self._group_name = group_or_world(group).group_name
            self._key = f"{BLOCK}/collectives/{self._group_name}"
            ended = {self._group_name: (_ENDED, own_rank())}
            weakref.finalize(self, _post_the_end, self._store, self._key, self._origin, ended, os.getpid())

    @waits_for(Cause.RANKS)
    def block_until_all_can_join(self) -> int | None:
        """See Note [Unscheduled all-reduce]. Returns a rank that can never join, if there is one."""
        totals, began = collectives_by_group(), time.monotonic()
        while self._origin.token:
            with self._lock:
                if (blocked := self._compare(totals, is_waiting=True)) is not None:
                    self._stop_counting()
                    return blocked
                if self._count_this_rank(totals) == self._ranks:
                    break
            time.sleep(min(0.001 + (time.monotonic() - began) / 10, _LOOK_SECONDS))
        return None

    def before_launch(self) -> None:
        with self._lock:
            self._at_launch = collectives_by_group()

    @waits_for(Cause.RANKS)
    def block_until(self, is_done: Callable[[], bool]) -> int | None:
        """Waits for the all-reduce that this rank has launched. Returns a rank that can't join it, if there is one."""
        # Another rank that reads many weights in a row waits for this rank's answer before each of them.
        pause = _LOOK_SECONDS / 100 if self._last_was_unscheduled else _LOOK_SECONDS
        next_look = time.monotonic() + pause
        while not is_done():
            self._give_way()
            if time.monotonic() > next_look:
                if (blocked := self.answer()) is not None:
                    return blocked
                pause = min(2 * pause, _LOOK_SECONDS)
                next_look = time.monotonic() + pause
        return None

    def after_all_reduce(self, token: int) -> None:
        with self._lock:
            self._last_was_unscheduled = self._counted_at is not None
            self._stop_counting()
            if self._store is not None and self._at_launch is not None:
                self._origin.token, self._origin.counts = token, self._at_launch
            self._at_launch = None

    def answer(self) -> int | None:
        """Does this rank's part in both notes. If it has launched an all-reduce, returns a rank that can't join."""
        with self._lock:
            if not self._origin.token:
                return None
            if self._at_launch is None:
                self._compare(collectives_by_group(), is_waiting=False)
                return None
            blocked = self._compare(self._at_launch, is_waiting=True)
            if blocked is None and self._store.check([self._counter_key(self._at_launch)]):
                self._count_this_rank(self._at_launch)
            return blocked

    def _compare(self, totals: _Counts, is_waiting: bool) -> int | None:
        """Raises the posted counts to this rank's. Returns a rank whose posted count is above this rank's."""
        own = {name: total - self._origin.counts.get(name, 0) for name, total in totals.items()}
        text = self._store.compare_set(self._key, "", "").decode()  # get() would block on a missing key
        token, posted = json.loads(text or "[0, {}]")  # by process group, the greatest count and whose it is
        if token != self._origin.token:
            if not is_waiting:
                return None
            posted = {}
        if higher := {name: (count, own_rank()) for name, count in own.items() if count > posted.get(name, [-1])[0]}:
            self._store.compare_set(self._key, text, json.dumps([self._origin.token, posted | higher]))
        return next((rank for name, (count, rank) in posted.items() if count > own.get(name, count)), None)

    def _counter_key(self, totals: _Counts) -> str:
        count = totals.get(self._group_name, 0) - self._origin.counts.get(self._group_name, 0)
        return f"{self._key}/{self._origin.token}/{count}"

    def _count_this_rank(self, totals: _Counts) -> int:
        """Counts it once, and returns how many ranks are counted."""
        is_new, self._counted_at = self._counted_at is None, self._counter_key(totals)
        return int(self._store.add(self._counted_at, int(is_new)))

    def _stop_counting(self) -> None:
        if self._counted_at is not None:
            self._store.delete_key(self._counted_at)
            self._counted_at = None


def _post_the_end(store: Any, key: str, origin: _Origin, ended: object, process_id: int) -> None:
    if origin.token and os.getpid() == process_id:  # a data loader's forked worker shares the store's socket
        with contextlib.suppress(StoreError):  # its host has finished
            store.set(key, json.dumps([origin.token, ended]))
