# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Follows one engine's steps, and decides whether activations or gathered weights get its spare memory first."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch

from ..common import torch_private
from ..common.engine_log import report
from ..common.memory_budget import MemoryBudget, size_of_batch
from ..common.wait_clock import Cause, WaitClock
from ..diagnostics.first_steps import RECOMPUTED_SHARE
from .activations import Activations
from .policy import Use, share_out

_STEP_TO_TIME = 5  # by then the blocks have had their trials, and ZeRO-3 has its groups
_STEP_TO_LOG = 7


class WeightCache(Protocol):
    """ZeRO-3's gathered weights. With them, ZeRO-3 itself tells the budget when a pass or an update ends."""

    def missing_bytes(self) -> int: ...


class Spending:
    """The uses of one engine's budget, and what each has been measured to save."""

    def __init__(self, budget: MemoryBudget, activations: Activations, cache: WeightCache | None) -> None:
        self.budget, self.activations, self._cache = budget, activations, cache
        self._steps = 0
        self._is_in_a_step = self._has_logged = False
        self._clock: WaitClock | None = None
        self._missing_bytes = 0  # of weights, in the step that was timed
        # Until then activations come first, so that the timed step shows what gathering the weights costs.
        self._recomputing_share, self._gathering_share_per_byte = 1.0, 0.0

    @torch.compiler.disable
    def begin_forward(self, args: Any, kwargs: Any) -> None:
        if torch_private.in_backward():
            return
        if self._is_in_a_step:
            self.budget.measure()
        elif torch.is_grad_enabled():
            self._begin_step()
        if self._cache is None:
            self.budget.begin_pass()
        self.budget.expect(size_of_batch(_tensors_in((args, kwargs))))
        self.activations.begin_forward()
        if self._cache is not None:
            self.budget.reserved_for_activations = self._share_of_activations(self._cache)

    @torch.compiler.disable
    def end_step(self, engine: Any) -> None:
        self._steps, self._is_in_a_step = self._steps + 1, False
        if self._cache is None:
            self.budget.end_step()
        elif self._clock is not None and self._steps == _STEP_TO_TIME:
            self._clock.stop()
            self._missing_bytes = self._cache.missing_bytes()
        self.activations.release()
        if not self._has_logged and (self._steps >= _STEP_TO_LOG or (self._steps > 1 and self.budget.shortfall())):
            self._has_logged = True
            report(engine, self.describe())

    def gigabytes_held(self) -> dict[str, float]:
        """In the latest micro-batch."""
        held = {"activations": self.activations.bytes_kept, "weights": self.budget.bytes_for_weights}
        return {f"budget_{use}_gb": nbytes / 1e9 for use, nbytes in held.items()}

    def describe(self) -> str:
        budget, activations = self.budget, self.activations
        start = f"memory_budget is {budget.nbytes / 1e9:.3g} GB"
        if shortfall := budget.shortfall():
            return f"{start}, and keeps nothing, since this job needs {shortfall / 1e9:.3g} GB more without it"
        uses = {
            f"the activations of {activations.blocks_kept} of {activations.blocks_run} checkpointed blocks": (
                activations.bytes_kept
            ),
            "gathered weights": budget.bytes_for_weights,
        }
        spent = " and ".join(f"{nbytes / 1e9:.3g} GB on {use}" for use, nbytes in uses.items() if nbytes)
        return f"{start}, and spends {spent or 'nothing, since it has found nothing to keep that fits'}"

    def _begin_step(self) -> None:
        self._is_in_a_step = True
        if self._cache is not None and self._steps + 1 == _STEP_TO_TIME:
            self._clock = WaitClock()

    def _share_of_activations(self, cache: WeightCache) -> int:
        if self._clock is not None and self._steps >= _STEP_TO_TIME and (waits := self._clock.shares()) is not None:
            self._clock = None
            self._recomputing_share = RECOMPUTED_SHARE * (1 - sum(waits.values()))
            self._gathering_share_per_byte = waits[Cause.WEIGHTS] / max(1, self._missing_bytes)
        weight_bytes = self.budget.bytes_for_weights + cache.missing_bytes()
        uses = {
            "activations": Use(self.activations.wanted_bytes, self._recomputing_share),
            "weights": Use(weight_bytes, self._gathering_share_per_byte * weight_bytes),
        }
        return share_out(self.budget.room(), uses)["activations"]


def _tensors_in(value: Any, path: tuple[object, ...] = ()) -> Iterator[tuple[tuple[object, ...], torch.Tensor]]:
    """Each with its place among the arguments."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(item, (*path, key))
