# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The small all-reduce in which ZeRO-3's ranks tell one another what they are doing, at each phase boundary.

Every message has the same size. So ranks that arrive from different phases still complete the all-reduce, and can then
say what is wrong.
"""

import itertools
import secrets
from collections import defaultdict
from typing import Any, NamedTuple

from ..common.c10d import ranks_of
from ..common.rank_check import listed, named
from ..common.rank_sync import AsyncMax, PendingMax, RankSync, digest, least_and_most, with_negatives
from .deadlocks import DeadlockCheck
from .plan.planner import Phase


class Status(NamedTuple):
    """One rank's message. Most fields are flags, and a digest is equal on two ranks if what it stands for is."""

    phase: int = 0
    sent: int = 0  # a digest of every all-gather and reduce-scatter so far
    is_opening: int = 0  # the rank is about to begin ``phase``
    is_working: int = 0  # the rank may yet make a request in this phase
    request: int = 0  # a digest of the weights and gradients that it asks for now, or 0
    resident: int = 0  # a digest of the weights that it has in memory
    token: int = 0  # a random number, of which the greatest identifies this all-reduce
    # These count as a phase opens.
    frozen: int = 0  # a digest of the weights that need no gradient
    begins_pass: int = 0
    is_evaluating: int = 0
    accumulates: int = 0  # it is a backward that fills ``.grad``, unlike ``torch.autograd.grad``
    has_hooks: int = 0
    has_written_shards: int = 0
    # These count as a phase closes.
    missed_trace: int = 0  # the rank needed something that the plan didn't have
    skipped: int = 0  # the plan had something that the rank didn't need
    wasted_much: int = 0
    modules: int = 0  # a digest of the modules that it ran forward
    has_raised: int = 0  # Note [A forward that raises]


class StatusRange(NamedTuple):
    """The result of a metadata all-reduce: the least and the greatest value of each field on any rank."""

    least: Status
    most: Status


class MetadataExchange:
    """The metadata all-reduces of one engine, which also check that the ranks have sent the same between them."""

    def __init__(self, model: Any, ranks: RankSync, deadlocks: DeadlockCheck) -> None:
        self.waiting_in: int | None = None  # the phase of the all-reduce that this rank is in, or that has failed
        self._model = model
        self._ranks = ranks
        self._deadlocks = deadlocks
        self._sent = 0
        self._unread: PendingMax | AsyncMax | None = None

    def note_sent(self, *numbers: int) -> None:
        self._sent = digest((self._sent, *numbers))

    def send_without_waiting(self, status: Status) -> None:
        """Takes part in an all-reduce. The next call of ``exchange`` returns its result, and launches none."""
        if self.waiting_in is None:  # else the other ranks may be gone
            self._unread = self._launch(status._replace(has_raised=1))

    def exchange(self, status: Status) -> StatusRange:
        self.waiting_in, unread, self._unread = status.phase, self._unread, None
        pending = unread or self._launch(status)
        if (blocked := self._deadlocks.block_until(pending.is_done)) is not None:
            raise RuntimeError(
                f"ZeRO-3's ranks wait for each other. This rank needs them all {self._describe(status.phase)}, and "
                f"rank {blocked} has ended, or gone on to another collective. A call that gathers weights takes every "
                "rank, so give each as many batches, or make the call inside `GatheredParameters`."
            )
        least, most = (Status(*numbers) for numbers in least_and_most(pending.result()))
        self._deadlocks.after_all_reduce(most.token)
        if (least.phase, most.phase) == (Phase.BACKWARD, Phase.STEP):  # any other pair of phases can be served
            raise RuntimeError(
                f"ZeRO-3's ranks have made different numbers of passes.\n  {self._list_phases(status.phase)}\n"
                "Ranks may run different modules, but each must run backward and step as often as the others. Give "
                "every rank as many batches. To skip a batch on one rank, multiply its loss by zero."
            )
        if least.sent != most.sent:
            raise RuntimeError(
                "ZeRO-3's ranks have gathered or reduced different weights together, so it stops before it updates "
                f"one.\n  {self._list_phases(status.phase)}\nCheck that every rank has built the same model."
            )
        self.waiting_in = None
        return StatusRange(least, most)

    def _launch(self, status: Status) -> PendingMax | AsyncMax:
        self._deadlocks.before_launch()
        status = status._replace(sent=self._sent, token=1 + secrets.randbits(62))
        pending = self._ranks.start_polled_max(with_negatives(status))
        self.note_sent()
        return pending

    def _list_phases(self, own: int) -> str:
        ranks_in = defaultdict(list)
        for rank, phase in zip(ranks_of(self._ranks.group), self._ranks.of_each_rank(own), strict=True):
            ranks_in[phase].append(rank)
        return listed([f"{named(ranks)}: {self._describe(phase)}" for phase, ranks in ranks_in.items()], "\n  ")

    def _describe(self, phase: int) -> str:
        if phase < Phase.CALL:
            return ("in a forward", "in a backward", "in the optimizer's step")[phase]
        names = itertools.islice((name for name, _ in self._model.named_modules()), phase - Phase.CALL, None)
        return f"in a call of {next(names, 'a module') or 'the model'}"
