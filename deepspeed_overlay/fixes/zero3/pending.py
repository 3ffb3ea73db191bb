# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The ZeRO-3 all-gathers and reduce-scatters that this rank has yet to launch. Every one of them passes through here.

Note [A launch that raises]
    A rank may run out of memory between deciding on a collective and launching it, and its script may go on. The other
    ranks have launched that collective, so it stays in the queue, with those after it, and goes before this rank's
    next one. Nobody waits for its result any more: such a gather is dropped, and such a reduction may carry zeros.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..common.streams import Stream
from ..common.upstream_types import Zero3Param
from .metadata import MetadataExchange
from .param import ParamStates
from .plan.buckets import Bucket
from .reduce_scatter import ReduceScatterer
from .registry import ParamRegistry


@dataclass(slots=True)
class _Gather:
    """An all-gather that this rank has yet to launch. The fields are the arguments of ``ParamStates.prefetch``."""

    params: dict[int, Zero3Param]
    secondary: Collection[int]
    wanted: Collection[int] | None


class PendingCollectives:
    """A queue of collectives, which keeps their order even if a launch raises. Every rank adds the same ones."""

    def __init__(
        self, params: ParamRegistry, states: ParamStates, scatterer: ReduceScatterer | None, metadata: MetadataExchange
    ) -> None:
        self.secondary: Collection[int] = ()  # the weights to gather from hpZ's secondary shards
        self._params = params
        self._states = states
        self._scatterer = scatterer
        self._metadata = metadata
        self._queue: deque[_Gather | Bucket] = deque()

    def add_gather(self, ids: Sequence[int], wanted: Collection[int] | None = None) -> None:
        """This rank will keep the weights that it lacks. If ``wanted`` is given, it keeps only those among them."""
        self._queue.append(_Gather({ds_id: self._params[ds_id] for ds_id in ids}, self.secondary, wanted))
        self._metadata.note_sent(0, *ids)

    def add_reduction(self, bucket: Bucket) -> None:
        self._queue.append(bucket)
        self._metadata.note_sent(1, *bucket.ids)

    def is_empty(self) -> bool:
        return not self._queue

    def forget_secondary_shards(self) -> None:
        """Every rank has dropped them, maybe after a phase that raised and left gathers here."""
        self.secondary = ()
        for collective in self._queue:
            if isinstance(collective, _Gather):
                collective.secondary = ()

    def launch(self, stream: Stream) -> None:
        """``stream`` is the current one. See Note [A launch that raises]."""
        queue = self._queue
        try:
            while queue:
                if isinstance(first := queue[0], _Gather):
                    self._states.prefetch(first.params, stream, first.secondary, first.wanted)
                    queue.popleft()
                else:
                    assert self._scatterer is not None
                    params = [self._params[ds_id] for ds_id in first.ids]
                    self._scatterer.launch(params, first.is_copied, on_launch=queue.popleft)
        finally:
            for collective in queue:
                if isinstance(collective, _Gather):
                    collective.wanted = ()
