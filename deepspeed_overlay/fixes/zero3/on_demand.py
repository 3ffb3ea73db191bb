# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Serves the ZeRO-3 weights and gradients that no plan covers.

Note [On-demand fetches]
    A rank that needs something outside the plan asks for it in a metadata all-reduce, and all ranks then gather or
    reduce whatever any of them has asked for. A rank that has finished its phase, or is waiting to open the next one,
    keeps joining these all-reduces until no rank is at work.

    A weight that the script has read outside its module is asked for in the same way. Every rank keeps that weight,
    since DeepSpeed's own gathers count on all ranks having the same ones. See Note [What stock keeps].
"""

from collections.abc import Sequence

from ..common.packing import pack
from ..common.rank_sync import RankSync, digest
from ..common.sharded_params import gathered_bytes
from ..common.streams import current_stream
from .gradients import UnreducedGradients
from .metadata import MetadataExchange, Status, StatusRange
from .param import ParamStates
from .pending import PendingCollectives
from .plan.planner import Phase, Planner
from .registry import ParamRegistry


class OnDemand:
    """The slow path, on which all ranks join in whatever gather or reduction any of them asks for."""

    def __init__(
        self,
        params: ParamRegistry,
        states: ParamStates,
        gradients: UnreducedGradients | None,
        planner: Planner,
        pending: PendingCollectives,
        metadata: MetadataExchange,
        ranks: RankSync,
    ) -> None:
        self.read_by_script: set[int] = set()  # the weights that it has read on any rank
        self._params = params
        self._states = states
        self._gradients = gradients
        self._planner = planner
        self._pending = pending
        self._metadata = metadata
        self._ranks = ranks

    def open_phase(self, status: Status) -> StatusRange | None:
        """Serves the other ranks until all open the same phase. Returns None for a call that not all of them make.

        Such a call goes ahead on demand. A call of the whole model first waits for the ranks that are calling a part,
        which may come to the whole model next.
        """
        calls_a_part = status.phase >= Phase.CALL
        while True:
            least, most = result = self.request(status._replace(is_opening=1, is_working=calls_a_part))
            if least.is_opening and least.phase == most.phase:
                return result
            if calls_a_part or (status.phase == Phase.FORWARD and least.is_opening and most.phase < Phase.CALL):
                return None

    def close_phase(self, status: Status) -> StatusRange:
        """Reduces this rank's remaining gradients, and serves the other ranks until they have finished too."""
        while True:
            gradients = self._gradients.ready_ids() if self._gradients is not None else []
            result = self.request(status._replace(is_working=bool(gradients)), gradients=gradients)
            if not result.most.is_working:
                return result

    def request(
        self, status: Status, weights: Sequence[int] = (), gradients: Sequence[int] = (), reads: Sequence[int] = ()
    ) -> StatusRange:
        """One metadata all-reduce, and the collectives that any rank has asked for in it."""
        self._pending.launch(current_stream())  # Note [A launch that raises]
        # Each request is one number, whose remainder by 3 tells the kinds apart.
        own = [3 * ds_id + kind for kind, ids in enumerate((weights, gradients, reads)) for ds_id in ids]
        least, most = result = self._metadata.exchange(status._replace(request=digest(tuple(own)) if own else 0))
        if not most.request:
            return result
        gathers = [weights] if weights else []
        if least.request != most.request:  # all ranks serve every request, and each keeps only its own ``weights``
            asked = sorted(self._ranks.union(own))
            of_any_rank, gradients, reads = ([n // 3 for n in asked if n % 3 == kind] for kind in range(3))
            most_bytes = self._planner.limits.outlier_bytes  # that a rank holds at a time for the other ranks
            gathers = list(pack(of_any_rank, lambda ds_id: (None, gathered_bytes(self._params[ds_id]), most_bytes)))
        for bucket in self._planner.buckets_for(gradients):
            self._pending.add_reduction(bucket)
        for ids in gathers:
            self._pending.add_gather(ids, wanted=weights)
        self.read_by_script.update(reads)
        self._states.cached_ids.difference_update(reads)
        self.gather_and_keep(reads)
        return result

    def gather_and_keep(self, ids: Sequence[int]) -> None:
        """Every rank calls this with the same weights. It also launches the collectives that are still pending."""
        stream = current_stream()
        if ids:
            self._pending.add_gather(ids)
        self._pending.launch(stream)
        for param in map(self._params.__getitem__, ids):
            self._states.claim([param], stream)
            if not param.ds_active_sub_modules:
                self._states.keep(param)
