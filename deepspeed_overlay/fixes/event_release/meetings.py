# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Where ZeRO-3's ranks tell one another what they are doing, in one small collective.

Every meeting has the same size, so ranks that come to different ones still meet, and can say what is wrong.
"""

import itertools
import secrets
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

from ..common.c10d import ranks_of
from ..common.consensus import Consensus, PendingExtremes
from ..common.rank_check import listed, named
from .deadlocks import DeadlockCheck
from .route import Place


class Word(NamedTuple):
    """What a rank says. All learn the least of each number, and the greatest."""

    place: int = 0
    sent: int = 0  # a digest of every gather and reduction so far
    opens: int = 0
    works: int = 0  # it may yet ask for something in this leg
    request: int = 0  # a digest of what it asks for now
    holdings: int = 0  # and of what it has
    token: int = 0  # random, and the greatest identifies this meeting
    # As a leg opens.
    frozen: int = 0
    begins_pass: int = 0
    evaluates: int = 0
    accumulates: int = 0
    hooked: int = 0
    has_news: int = 0
    slack: int = 0  # Note [Slack]
    # As it closes.
    strayed: int = 0
    skipped: int = 0
    wasted: int = 0  # it skipped much
    modules: int = 0  # a digest of those that it ran forward
    has_left: int = 0  # Note [Leaving word]


class Minutes(NamedTuple):
    """The result of a metadata all-reduce: the least and the greatest value of each field on any rank."""

    least: Word
    most: Word


def digest(value: Hashable) -> int:
    """Above 0. Python hashes integers, and tuples and sets of them, alike in every process."""
    return 1 + hash(value) % 2**61


class Meetings:
    """The metadata all-reduces of one engine, with a digest of what it has sent between them."""

    def __init__(self, model: Any, consensus: Consensus) -> None:
        self.sent = 0
        self.waits_at: int | None = None  # the place of the meeting that this rank is in, or that has failed
        self.deadlocks = DeadlockCheck(consensus.group)
        self._unread: PendingExtremes | None = None
        self._model = model
        self._consensus = consensus

    def note_sent(self, *numbers: int) -> None:
        self.sent = digest((self.sent, *numbers))

    def leave_word(self, word: Word) -> None:
        """Takes part in a meeting without waiting for it. The next ``hold`` gives its minutes, and holds none."""
        if self.waits_at is None:  # else the others may be gone
            self._unread = self._launch(word._replace(has_left=1))

    def hold(self, word: Word) -> Minutes:
        self.waits_at, unread, self._unread = word.place, self._unread, None
        pending = unread or self._launch(word)
        if (blocked := self.deadlocks.block_until(pending.is_done)) is not None:
            raise RuntimeError(
                f"ZeRO-3's ranks wait for each other. This rank needs them all {self._describe(word.place)}, and rank "
                f"{blocked} has ended, or gone on to another collective. A call that gathers weights takes every "
                "rank, so give each as many batches, or make the call inside `GatheredParameters`."
            )
        least, most = (Word(*numbers) for numbers in pending.result())
        self.deadlocks.after_all_reduce(most.token)
        if (least.place, most.place) == (Place.BACKWARD, Place.STEP):  # any other pair of places can be served
            raise RuntimeError(
                f"ZeRO-3's ranks have made different numbers of passes.\n  {self._whereabouts(word.place)}\n"
                "Ranks may run different modules, but each must run backward and step as often as the others. Give "
                "every rank as many batches. To skip a batch on one rank, multiply its loss by zero."
            )
        if least.sent != most.sent:
            raise RuntimeError(
                "ZeRO-3's ranks have gathered or reduced different weights together, so it stops before it updates "
                f"one.\n  {self._whereabouts(word.place)}\nCheck that every rank has built the same model."
            )
        self.waits_at = None
        return Minutes(least, most)

    def _launch(self, word: Word) -> PendingExtremes:
        self.deadlocks.before_launch()
        pending = self._consensus.begin_extremes(word._replace(sent=self.sent, token=1 + secrets.randbits(62)))
        self.note_sent()
        return pending

    def _whereabouts(self, place: int) -> str:
        ranks_at = defaultdict(list)
        for rank, other in zip(ranks_of(self._consensus.group), self._consensus.of_each_rank(place), strict=True):
            ranks_at[other].append(rank)
        return listed([f"{named(ranks)}: {self._describe(other)}" for other, ranks in ranks_at.items()], "\n  ")

    def _describe(self, place: int) -> str:
        if place < Place.CALL:
            return ("in a forward", "in a backward", "in the optimizer's step")[place]
        names = itertools.islice((name for name, _ in self._model.named_modules()), place - Place.CALL, None)
        return f"in a call of {next(names, 'a module') or 'the model'}"
