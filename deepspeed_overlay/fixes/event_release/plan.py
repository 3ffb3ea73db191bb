# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""When to gather and release each ZeRO-3 weight, worked out once from the steps of a pass.

The plan depends on the steps and the limits alone, never on timing, so every rank reaches the same one.
"""

import bisect
import enum
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_TYPICAL_MODULES_AHEAD = 3  # about one transformer block
_BATCHES_TO_A_LAUNCH = 8


class Weight(NamedTuple):
    """What the planner knows of a ZeRO-3 weight."""

    id: int
    numel: int
    nbytes: int
    persistent: bool = False


class Step(NamedTuple):
    """One module call, forward or backward. ``recompute`` marks a forward that checkpointing runs in backward."""

    weights: Sequence[Weight]
    recompute: bool = False
    held: Collection[int] = ()  # the ids of those that an earlier step is still using


@dataclass(frozen=True)
class Limits:
    """The bounds on prefetching and on keeping weights, from the user's config and the model's sizes."""

    prefetch_bytes: int  # prefetch stops at the weight or group that crosses this
    batch_bytes: int  # and resumes when there is this much room, so that small weights share a collective
    outlier_bytes: int  # a larger weight, such as an LM head, may set the peak, and so puts off prefetch
    max_live_numel: int
    max_reuse_numel: int
    stock_prefetch_numel: int = 0
    group_bytes: int = 0  # the most that is gathered, released and reduced as one; prefetch splits no such step

    def stock_keeps_all(self, numel: int) -> bool:
        """Whether stock leaves a model of this size gathered from its forward until its backward."""
        return numel <= min(self.max_live_numel, max(self.max_reuse_numel, self.stock_prefetch_numel))

    @property
    def launch_bytes(self) -> int:
        """Weights that start together share a launch up to this size. A module waits for all of its launch."""
        return max(min(self.prefetch_bytes // 2, _BATCHES_TO_A_LAUNCH * self.batch_bytes), self.group_bytes)


class Reuse(enum.Enum):
    """Who keeps a weight that its module has finished with."""

    PLANNED = enum.auto()
    ON_STOCK = enum.auto()  # its next use is within the reuse distance
    IN_STOCKS_PREFETCH = enum.auto()  # which keeps what it reaches, and runs on to stage3_max_live_parameters
    NONE = enum.auto()


class PutOff(NamedTuple):
    """What a step would prefetch but for an outlier, and the next one gathers. See Note [Slack]."""

    ids: list[int]
    nbytes: int  # for them, the outlier and its gradient


class _Gather(NamedTuple):
    """One all-gather of a weight, between the step that released it and the step that needs it."""

    weight: Weight
    needed_at: int
    released_at: int  # the step that released it last, or -1


def auto_prefetch_bytes(module_bytes: Sequence[int]) -> int:
    """A prefetch distance for a model whose modules have these sizes. It doesn't grow with depth.

    The typical module is the median by bytes, which ignores both the many norms and the few embeddings.
    """
    sizes = sorted(module_bytes)
    running = list(itertools.accumulate(sizes))
    return _TYPICAL_MODULES_AHEAD * sizes[bisect.bisect_left(running, running[-1] / 2)] if sizes else 0


def _moved_before(steps: Sequence[Step], size: Callable[[Weight], int]) -> list[int]:
    return [0, *itertools.accumulate(sum(size(w) for w in step.weights if not w.persistent) for step in steps)]


class GatherPlan:
    """For each step of a pass, the weights to prefetch before it and to release after it."""

    def __init__(self, steps: Sequence[Step], limits: Limits) -> None:
        self._uses: dict[int, list[int]] = defaultdict(list)
        self._kept: set[tuple[int, int]] = set()  # (weight id, step) of each use that the next use reuses
        self._open: set[tuple[int, int]] = set()  # and of each other that lasts until then
        self._numel_before = _moved_before(steps, lambda weight: weight.numel)
        self._limits = limits
        self._numel_of: dict[int, int] = {}
        self._distinct_before = [0]  # as ``_numel_before``, with each weight counted at its first use only
        for weights, *_ in steps:
            new = {w.id: w.numel for w in weights if not w.persistent and w.id not in self._numel_of}
            self._numel_of |= new
            self._distinct_before.append(self._distinct_before[-1] + sum(new.values()))
        self.put_off: dict[int, PutOff] = {}  # by step
        self.prefetch = self._schedule(steps, self._find_gathers(steps, limits), limits)
        """For each step, the ids of the weights to start gathering before its module runs."""
        for step, (ids, _) in list(self.put_off.items()):
            if not set(ids) <= {*(weight.id for weight in steps[step + 1].weights), *self.prefetch[step + 1]}:
                del self.put_off[step]
        self.fates = [self._fates(step, done) for done, step in enumerate(steps, 1)]
        """And of its own weights, by who keeps them afterwards."""

    def reuse(self, weight_id: int, steps_done: int) -> Reuse:
        uses = self._uses.get(weight_id, [])
        done = bisect.bisect_left(uses, steps_done)
        if not 0 < done < len(uses):
            return Reuse.NONE
        if (use := (weight_id, uses[done - 1])) in self._kept or use in self._open:
            return Reuse.PLANNED
        next_use, limits = uses[done], self._limits
        if self._numel_before[next_use] - self._numel_before[steps_done] < limits.max_reuse_numel:
            return Reuse.ON_STOCK
        live = self._numel_of[weight_id] + self._distinct_before[next_use] - self._distinct_before[steps_done]
        return Reuse.IN_STOCKS_PREFETCH if limits.stock_prefetch_numel and live < limits.max_live_numel else Reuse.NONE

    def _fates(self, step: Step, steps_done: int) -> dict[Reuse, list[int]]:
        fates: dict[Reuse, list[int]] = {reuse: [] for reuse in Reuse}
        for weight in step.weights:
            fates[Reuse.PLANNED if weight.persistent else self.reuse(weight.id, steps_done)].append(weight.id)
        return fates

    def _find_gathers(self, steps: Sequence[Step], limits: Limits) -> list[_Gather]:
        """Decide which uses reuse a gathered weight. Returns the others, in order."""
        bytes_before, numel_before = _moved_before(steps, lambda weight: weight.nbytes), self._numel_before

        def worth_keeping(last: int, now: int) -> bool:
            # A weight inside the prefetch distance would be gathered again at once. A recomputed one is about to
            # run backward, and releasing it would send every weight a third time.
            near = bytes_before[now] - bytes_before[last + 1] <= limits.prefetch_bytes
            allowed = numel_before[now] - numel_before[last + 1] < min(limits.max_reuse_numel, limits.max_live_numel)
            return allowed and (near or steps[last].recompute)

        gathers = []
        for index, step in enumerate(steps):
            for weight in step.weights:
                uses = self._uses[weight.id]
                if uses and (weight.persistent or worth_keeping(uses[-1], index)):
                    self._kept.add((weight.id, uses[-1]))
                elif uses and weight.id in step.held:
                    self._open.add((weight.id, uses[-1]))
                else:
                    gathers.append(_Gather(weight, index, uses[-1] if uses else -1))
                uses.append(index)
        return gathers

    def _schedule(self, steps: Sequence[Step], gathers: list[_Gather], limits: Limits) -> list[list[int]]:
        prefetch: list[list[int]] = [[] for _ in steps]
        arriving = [0] * len(steps)  # prefetched bytes, by the step that needs them
        is_group = [sum(weight.nbytes for weight in step.weights) <= limits.group_bytes for step in steps]
        cursor = ahead = live = 0
        outliers: dict[int, int] = {}  # the bytes of those in use, or kept for their next use

        def in_reach(index: int) -> list[_Gather]:
            found: list[_Gather] = []
            nbytes, numel = ahead, live
            while cursor + len(found) < len(gathers) and numel < limits.max_live_numel:
                weight, needed_at, released_at = gather = gathers[cursor + len(found)]
                is_begun = arriving[needed_at] or (found and found[-1].needed_at == needed_at)
                if released_at >= index or not (nbytes < limits.prefetch_bytes or (is_begun and is_group[needed_at])):
                    break
                found.append(gather)
                nbytes, numel = nbytes + weight.nbytes, numel + weight.numel
            return found

        for index, step in enumerate(steps):
            while cursor < len(gathers) and gathers[cursor].needed_at <= index:  # gathered on demand
                live += gathers[cursor].weight.numel
                cursor += 1
            ahead -= arriving[index]
            outliers |= {w.id: w.nbytes for w in step.weights if w.nbytes > limits.outlier_bytes and not w.persistent}
            due = in_reach(index) if ahead == 0 or ahead + limits.batch_bytes <= limits.prefetch_bytes else []
            if outliers and due:
                nbytes = 2 * sum(outliers.values()) + sum(gather.weight.nbytes for gather in due)
                self.put_off[index] = PutOff([gather.weight.id for gather in due], nbytes)
            for weight, needed_at, _ in () if outliers else due:
                prefetch[index].append(weight.id)
                arriving[needed_at] += weight.nbytes
                ahead += weight.nbytes
                live += weight.numel
                cursor += 1
            released = [w for w in step.weights if not w.persistent and (w.id, index) not in self._kept]
            live -= sum(weight.numel for weight in released if (weight.id, index) not in self._open)
            for weight in released:
                outliers.pop(weight.id, None)
        return prefetch
