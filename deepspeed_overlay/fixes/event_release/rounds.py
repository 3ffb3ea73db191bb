# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Serves the ZeRO-3 weights and gradients that no plan covers. See Note [One order of calls].

Note [Rounds]
    A rank that needs something asks for it at a meeting, and all ranks then send whatever any has asked for. One that
    has finished its leg, or is waiting to open the next, keeps coming until none is at work.

    A weight that the script has read outside its module is asked for in the same way. Every rank keeps that one, since
    DeepSpeed's own gathers count on all ranks having the same weights. See Note [What stock keeps].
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
from .weight_states import WeightStates


class Rounds:
    """The on-demand path, in which all ranks join in whatever gather or reduction any of them asks for."""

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
        self.read_by_script: set[int] = set()  # on any rank, and the same on all
        self._consensus = consensus
        self._most_bytes = most_bytes

    def open(self, word: Word) -> Minutes | None:
        """Waits for all ranks to open the same leg. A call that not all of them make goes ahead, and gets None.

        A call of the whole model first waits for the ranks that are calling a part, which may come to it next.
        """
        is_call = word.place >= Place.CALL
        while True:
            least, most = minutes = self.ask(word._replace(opens=1, works=is_call))
            if least.opens and least.place == most.place:
                return minutes
            if is_call or (word.place == Place.FORWARD and least.opens and most.place < Place.CALL):
                return None

    def close(self, word: Word) -> Minutes:
        """Sends this rank's last gradients, and serves the others until they have finished too."""
        while True:
            gradients = self.gradients.ready_ids() if self.gradients is not None else []
            minutes = self.ask(word._replace(works=bool(gradients)), gradients=gradients)
            if not minutes.most.works:
                return minutes

    def ask(
        self, word: Word, weights: Sequence[int] = (), gradients: Sequence[int] = (), reads: Sequence[int] = ()
    ) -> Minutes:
        """One of Note [Rounds]."""
        stream = current_stream()
        self.outbox.send(stream)  # Note [Owed calls]
        request = [3 * ds_id + kind for kind, ids in enumerate((weights, gradients, reads)) for ds_id in ids]
        least, most = minutes = self.meetings.hold(word._replace(request=digest(tuple(request)) if request else 0))
        if not most.request:
            return minutes
        lots = [weights] if weights else []
        if least.request != most.request:
            asked = sorted(self._consensus.union(request))
            of_any_rank, gradients, reads = ([n // 3 for n in asked if n % 3 == kind] for kind in range(3))
            lots = list(self._in_lots(of_any_rank))
        if self.gradients is not None:
            for launch in self.gradients.packer.pack([[self.params[ds_id] for ds_id in gradients]]):
                self.outbox.add_reduction(launch)
        for lot in lots:
            self.outbox.add_gather(lot, weights)
        self.read_by_script.update(reads)
        self.states.parks.difference_update(reads)
        self.gather_and_keep([self.params[ds_id] for ds_id in reads])
        return minutes

    def gather_and_keep(self, params: Sequence[Any]) -> None:
        """Every rank calls this with the same weights. It launches the calls that are still pending too."""
        stream = current_stream()
        if params:
            self.outbox.add_gather([param.ds_id for param in params])
        self.outbox.send(stream)
        for param in params:
            self.states.claim(param, stream)
            if not param.ds_active_sub_modules:
                self.states.keep(param)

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
