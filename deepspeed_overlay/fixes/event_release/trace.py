# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Records which ZeRO-3 weights each pass uses, and follows the plan made from an earlier pass while they match.

A pass runs from one call of the whole model to the next. One that stops early, as evaluation does, still matches.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from deepspeed.runtime.zero.utils import assert_ints_same_as_other_ranks

from ..common.torch_private import in_backward
from .gather import gathered_bytes
from .plan import GatherPlan, Limits, Reuse, Step, Weight

_LONGEST_TRACE = 200_000  # a script that calls only submodules never ends its pass

_Use = tuple[list[int], bool]  # the ids of a module's weights, and whether checkpointing is recomputing it


class GatherTrace:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._params: dict[int, Any] = {}
        self._uses: list[_Use] = []
        self._planned_uses: list[_Use] = []
        self._plan = GatherPlan([], limits)
        self._stock_keeps: set[int] | None = None
        self.on_plan = True

    @property
    def step(self) -> int:
        return len(self._uses)

    def planned(self) -> Iterator[Any] | None:
        """The weights of the plan, if there is one."""
        return (self._params[ds_id] for ids, _ in self._planned_uses for ds_id in ids) if self._planned_uses else None

    def planned_uses(self) -> list[list[Any]]:
        return [[self._params[ds_id] for ds_id in ids] for ids, _ in self._planned_uses]

    def begin_pass(self) -> bool:
        """If the last pass left the plan, it becomes the plan, which takes every rank. Returns whether it did."""
        replans = not self.on_plan and len(self._uses) < _LONGEST_TRACE
        if replans:
            assert_ints_same_as_other_ranks([ds_id for ids, _ in self._uses for ds_id in ids])
            weights = {
                ds_id: Weight(ds_id, param.ds_numel, gathered_bytes(param), param.ds_persist)
                for ds_id, param in self._params.items()
            }
            steps = [Step([weights[ds_id] for ds_id in ids], recompute) for ids, recompute in self._uses]
            self._plan, self._planned_uses = GatherPlan(steps, self._limits), self._uses
        self._uses, self.on_plan, self._stock_keeps = [], True, None
        return replans

    def expect_other_steps(self) -> None:
        """New groups will take this pass off the plan, but not off stock's."""
        first_uses = {ds_id: step for step, (ids, _) in reversed(list(enumerate(self._planned_uses))) for ds_id in ids}
        self._stock_keeps = {
            ds_id for ds_id, step in first_uses.items() if self._plan.reuse(ds_id, step + 1) is not Reuse.NONE
        }

    def advance(self, params: Sequence[Any], recompute: bool) -> list[Any]:
        """Note that a module needs ``params``. Returns the parameters to prefetch now."""
        step = len(self._uses)
        use = ([param.ds_id for param in params], recompute)
        self.on_plan = self.on_plan and step < len(self._planned_uses) and self._planned_uses[step] == use
        if self.on_plan or step < _LONGEST_TRACE:
            self._uses.append(use)
        if self.on_plan:
            return [self._params[ds_id] for ds_id in self._plan.prefetch[step]]
        self._params.update(zip(use[0], params, strict=True))
        return []

    def reuse(self, param: Any) -> Reuse:
        """With no plan to follow even a persistent weight is released, as on stock."""
        if not self.on_plan and self._stock_keeps is None:
            return Reuse.NONE
        if param.ds_persist:
            return Reuse.PLANNED
        if self.on_plan:
            return self._plan.reuse(param.ds_id, len(self._uses))
        return Reuse.ON_STOCK if param.ds_id in (self._stock_keeps or ()) and not in_backward() else Reuse.NONE
