# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Serves the ZeRO-3 weights and gradients that no plan covers. See Note [One order of calls].

Note [Rounds]
    A rank that needs something asks for it at a meeting, and all ranks then send whatever any has asked for. One that
    has finished its leg, or is waiting to open the next, keeps coming until none is at work.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ..common.consensus import Consensus
from ..common.streams import current_stream
from .gather import gathered_bytes
from .gradients import GradientRelease
from .holdings import Weights
from .meetings import Meetings, Minutes, Word, digest
from .outbox import Outbox
from .route import Place
from .tail import Tail
from .weight_states import WeightStates


class Rounds:
    def __init__(
        self,
        model: Any,
        params: Weights,
        states: WeightStates,
        gradients: GradientRelease | None,
        consensus: Consensus,
        most_bytes: int,
    ) -> None:
        """A rank holds about ``most_bytes`` at a time for the others."""
        self.meetings = Meetings(model, consensus)
        self.outbox = Outbox(params, states, gradients, self.meetings)
        self.params = params
        self.states = states
        self.gradients = gradients
        self.tail: Tail | None = None
        self._consensus = consensus
        self._most_bytes = most_bytes

    def open(self, word: Word) -> Minutes | None:
        """Waits for all ranks to open the same leg. A call that not all of them make goes ahead, and gets None."""
        is_call = word.place >= Place.CALL
        while True:
            least, most = minutes = self.ask(word._replace(opens=1, works=is_call))
            if least.opens and least.place == most.place:
                return minutes
            if is_call:
                return None

    def close(self, word: Word) -> Minutes:
        """Sends this rank's last gradients, and serves the others until they have finished too."""
        while True:
            gradients = self.gradients.ready_ids() if self.gradients is not None else []
            minutes = self.ask(word._replace(works=bool(gradients)), gradients=gradients)
            if not minutes.most.works:
                return minutes

    def ask(self, word: Word, weights: Sequence[int] = (), gradients: Sequence[int] = ()) -> Minutes:
        """One of Note [Rounds]."""
        self.outbox.send(current_stream())  # Note [Owed calls]
        request = digest((*weights, -1, *gradients)) if weights or gradients else 0
        least, most = minutes = self.meetings.hold(word._replace(request=request))
        if not most.request:
            return minutes
        lots = [weights] if weights else []
        if least.request != most.request:
            asked = sorted(self._consensus.union([*(2 * one for one in weights), *(2 * one + 1 for one in gradients)]))
            lots = list(self._in_lots([number // 2 for number in asked if number % 2 == 0]))
            gradients = [number // 2 for number in asked if number % 2]
        if self.tail is not None and gradients:  # a weight's gradients are added in their order
            self.tail.post()
        if self.gradients is not None:
            for launch in self.gradients.packer.pack([[self.params[ds_id] for ds_id in gradients]]):
                self.outbox.add_reduction(launch)
        for lot in lots:
            self.outbox.add_gather(lot, weights)
        self.outbox.send(current_stream())
        return minutes

    def _in_lots(self, ids: list[int]) -> Iterator[list[int]]:
        lot: list[int] = []
        room = self._most_bytes
        for ds_id in ids:
            nbytes = gathered_bytes(self.params[ds_id])
            if lot and nbytes > room:
                yield lot
                lot, room = [], self._most_bytes
            lot.append(ds_id)
            room -= nbytes
        if lot:
            yield lot
