# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tells a ZeRO-3 rank that waits for the next metadata all-reduce whether the other ranks can ever join it.

Note [Proof of a deadlock]
    A rank that has begun a collective which the waiting rank has not begun can't join: it waits for that rank in turn,
    or the two calls have been paired with each other. So a waiting rank posts in the rendezvous store how many
    collectives it has begun in each process group since the last metadata all-reduce, and the others compare theirs.
    A rank that is blocked in a collective does that from the stall watch's thread.

    Time decides only when the ranks compare. A rank that is merely late has begun no more than the waiting one, and is
    waited for however long it takes.
"""

import json
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..common.c10d import group_or_world, own_rank, size_of
from ..common.rank_check import rendezvous_store
from ..common.settings import BLOCK
from ..common.torch_private import collectives_by_group
from ..common.wait_clock import Cause, waits_for

_LOOK_SECONDS = 1.0  # between a waiting rank's looks at the store, since most waits need none
_SPIN_SECONDS = 1e-5

_Counts = dict[str, int]  # of collectives, by the name of the process group


class _Origin(NamedTuple):
    """The launch of the last metadata all-reduce, from which every rank counts."""

    name: int  # random, and the same on every rank, so that it matches nothing that an earlier job left in the store
    counts: _Counts


class _Notice(NamedTuple):
    """What a waiting rank has posted."""

    origin: int = 0
    rank: int = 0
    counts: _Counts = {}
    blocked_rank: int | None = None  # a rank that is known to be unable to join


class DeadlockCheck:
    """This rank's position among its collectives, and its side of Note [Proof of a deadlock]."""

    def __init__(self, group: Any) -> None:
        self._store = rendezvous_store()
        self._ranks = size_of(group)
        self._key = f"{BLOCK}/waiting/{group_or_world(group).group_name}" if self._store else ""
        self._lock = threading.Lock()  # the stall watch's thread calls ``look``
        self._origin: _Origin | None = None
        self._at_launch: _Counts | None = None  # set while this rank's part in an all-reduce is launched and unread
        self._arrivals_key: str | None = None  # set once this rank has counted itself there
        self._had_to_arrive = False  # for the last all-reduce

    @waits_for(Cause.RANKS)
    def wait_until_expected(self) -> int | None:
        """For a rank that wants an all-reduce where the script may have sent the others to a collective of its own.

        Waits until every rank wants one too, or has launched one. Returns a rank that never will, if there is one.
        """
        totals, began = collectives_by_group(), time.monotonic()
        while self._origin is not None:
            with self._lock:
                blocked = self._compare(self._origin, totals, is_waiting=True)
                if blocked is not None or self._arrive(self._origin) == self._ranks:
                    return blocked
            time.sleep(min(0.001 + (time.monotonic() - began) / 10, _LOOK_SECONDS))
        return None

    def before_launch(self) -> None:
        with self._lock:
            self._at_launch = collectives_by_group()

    @waits_for(Cause.RANKS)
    def wait_until(self, is_done: Callable[[], bool]) -> int | None:
        """Waits for the all-reduce that this rank has launched. Returns a rank that can't join it, if there is one."""
        pause = _LOOK_SECONDS / 100 if self._had_to_arrive else _LOOK_SECONDS  # a script reads many weights in a row
        next_look = time.monotonic() + pause
        while not is_done():
            time.sleep(_SPIN_SECONDS)
            if time.monotonic() > next_look:
                if (blocked := self.look()) is not None:
                    return blocked
                pause = min(2 * pause, _LOOK_SECONDS)
                next_look = time.monotonic() + pause
        return None

    def after_all_reduce(self, name: int) -> None:
        with self._lock:
            if self._arrivals_key is not None:
                self._store.delete_key(self._arrivals_key)
            if self._store is not None and self._at_launch is not None:
                self._origin = _Origin(name, self._at_launch)
            self._had_to_arrive, self._arrivals_key, self._at_launch = self._arrivals_key is not None, None, None

    def look(self) -> int | None:
        """Answers the ranks that are waiting. Returns a rank that can't join the next all-reduce, if one is known."""
        with self._lock:
            if (origin := self._origin) is None:
                return None
            if self._at_launch is None:
                return self._compare(origin, collectives_by_group(), is_waiting=False)
            blocked = self._compare(origin, self._at_launch, is_waiting=True)
            if blocked is None and self._store.check([f"{self._key}/{origin.name}"]):
                self._arrive(origin)
            return blocked

    def _arrive(self, origin: _Origin) -> int:
        """Counts this rank among those that can join, once. Returns the count."""
        is_new, self._arrivals_key = self._arrivals_key is None, f"{self._key}/{origin.name}"
        return int(self._store.add(self._arrivals_key, int(is_new)))

    def _compare(self, origin: _Origin, totals: _Counts, is_waiting: bool) -> int | None:
        """Returns the blocked rank, if this comparison or an earlier one has found it."""
        counts = {name: total - origin.counts.get(name, 0) for name, total in totals.items()}
        text = self._store.compare_set(self._key, "", "").decode()  # get() would block on a missing key
        if is_waiting and _parse(text).origin != origin.name:
            text = self._store.compare_set(self._key, text, json.dumps([origin.name, own_rank(), counts])).decode()
        if (notice := _parse(text)).origin != origin.name:
            return None
        leads = [counts[name] - count for name, count in notice.counts.items() if name in counts]
        is_ahead, is_behind = any(lead > 0 for lead in leads), is_waiting and any(lead < 0 for lead in leads)
        if notice.blocked_rank is None and (is_ahead or is_behind):
            notice = notice._replace(blocked_rank=own_rank() if is_ahead else notice.rank)
            self._store.compare_set(self._key, text, json.dumps(notice))
        return notice.blocked_rank


def _parse(text: str) -> _Notice:
    return _Notice(*json.loads(text or "[]"))
