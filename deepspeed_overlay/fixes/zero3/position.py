# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Where a rank is in its ZeRO-3 pass. The coordinator alone changes this, and the release policy reads it."""

from ..common.torch_private import in_backward
from .plan.cursor import PlanCursor
from .plan.planner import Planner
from .plan.prefetch import Reuse


class Position:
    """This rank's phase, and what the agreed plan asks of it there."""

    def __init__(self, planner: Planner) -> None:
        self.phase: int | None = None  # None between phases
        self.cursor: PlanCursor | None = None  # of the latest phase, unless this rank has left its plan
        self.is_on_plan = False  # whether the cursor is still to reach the end of its phase
        self.required: set[int] = set()  # the weights to keep gathered. On the plan it is the cursor's own set.
        self.small_model: frozenset[int] = frozenset()  # the weights of the forward, under Note [Small models]
        self.reused_before_regrouping: set[int] | None = None  # set in a pass whose groups have just changed
        self._planner = planner

    def reuse(self, ds_id: int) -> Reuse:
        """Who would keep this weight for a later use. Off the plan, any expected reuse counts as stock's."""
        if self.cursor is not None:
            return self.cursor.reuse(ds_id)
        reused = self._planner.reused_ids() if self.reused_before_regrouping is None else self.reused_before_regrouping
        return Reuse.WITHIN_REUSE_DISTANCE if ds_id in reused and not in_backward() else Reuse.NONE
