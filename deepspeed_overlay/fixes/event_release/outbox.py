# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The ZeRO-3 gathers and reductions that this rank has yet to launch. See Note [One order of calls].

Note [Owed calls]
    A rank may run out of memory between deciding on a call and launching it, and its script may go on. The others have
    launched that call, so it stays here, with those after it, and goes before this rank's next. Nobody waits for its
    result any more: such a gather is dropped, and such a reduction may carry zeros.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ..common.streams import Stream
from .gradients import GradientRelease
from .holdings import Weights
from .launches import Launch
from .meetings import Meetings
from .weight_states import WeightStates


@dataclass(slots=True)
class _Gather:
    """An all-gather that this rank has yet to launch."""

    params: dict[int, Any]  # by ds_id, those that are still to start
    cut: Collection[int]
    wanted: Collection[int] | None


class Outbox:
    """The queue of pending collectives, which keeps their order even if a launch raises."""

    def __init__(
        self, params: Weights, states: WeightStates, gradients: GradientRelease | None, meetings: Meetings
    ) -> None:
        self.cut: Collection[int] = ()  # the weights to gather from hpZ's secondary shards
        self._params = params
        self._states = states
        self._gradients = gradients
        self._meetings = meetings
        self._calls: deque[_Gather | Launch] = deque()

    def add_gather(self, ids: Sequence[int], wanted: Collection[int] | None = None) -> None:
        """Every rank calls this. It prefetches those that it lacks, of the ``wanted`` ones or of all."""
        self._calls.append(_Gather({ds_id: self._params[ds_id] for ds_id in ids}, self.cut, wanted))
        self._meetings.note_sent(0, *ids)

    def add_reduction(self, launch: Launch) -> None:
        """Every rank calls this, and gives zeros for the gradients that it doesn't have ready."""
        self._calls.append(launch)
        self._meetings.note_sent(1, *launch.ids)

    def is_empty(self) -> bool:
        return not self._calls

    def forget_cut(self) -> None:
        """Every rank has dropped its secondary shards, maybe in a leg that has raised."""
        self.cut = ()
        for call in self._calls:
            if isinstance(call, _Gather):
                call.cut = ()

    def send(self, stream: Stream) -> None:
        """``stream`` is the current one. See Note [Owed calls]."""
        calls = self._calls
        try:
            while calls:
                if isinstance(call := calls[0], _Gather):
                    self._states.prefetch(call.params, stream, call.cut, call.wanted)
                    calls.popleft()
                else:
                    assert self._gradients is not None
                    self._gradients.send(call, on_launch=calls.popleft)
        finally:
            for call in calls:
                if isinstance(call, _Gather):
                    call.wanted = ()
