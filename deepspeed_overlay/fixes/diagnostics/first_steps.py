# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Logs one line on an early step: what it waited for, the memory, and the setting that would help most."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from deepspeed import comm as dist

from ..common.engine_log import report
from ..common.memory import device_bytes, peak_bytes
from ..common.streams import is_capturing
from ..common.wait_clock import Cause, WaitClock, a_clock_is_running

_STEPS_TO_SETTLE = 3  # by then ZeRO-3 has its plan, and has filled its memory budget
_STEPS_TO_RECORD = 7  # the ranks write their files at different speeds, and the step after that waits for the slowest
_WORTHWHILE = 0.03  # of a step


class Remedy(NamedTuple):
    """A setting that would shorten one kind of wait, and the memory that it needs."""

    cause: Cause
    setting: str
    spare_bytes: int = 0  # that it takes


def watch_first_steps(engine: Any, remedies: Sequence[Remedy]) -> None:
    """Of the ``remedies`` for one cause, the best comes first."""
    if dist.get_rank() == 0:
        engine._first_steps = _FirstSteps(remedies)


def note_forward(engine: Any) -> None:
    """Call as the engine's forward begins."""
    if torch.compiler.is_compiling() or (watch := vars(engine).get("_first_steps")) is None or is_capturing():
        return
    # Until fp16 stops overflowing, the optimizer has no state, and the peak would be too low.
    if line := watch.at_forward(engine.global_steps - engine.skipped_steps):
        engine._first_steps = None
        report(engine, line)


class _FirstSteps:
    """The state of one engine's early steps, until one of them has been timed and logged."""

    def __init__(self, remedies: Sequence[Remedy]) -> None:
        self._remedies = remedies
        self._untimed = _STEPS_TO_RECORD if os.environ.get("DS_OVERLAY_RECORD") else _STEPS_TO_SETTLE
        self._step: int | None = None
        self._steps_seen = self._peak = 0
        self._clock: WaitClock | None = None
        self._has_stopped = False

    def at_forward(self, step: int) -> str | None:
        """The line, once it is known. A resumed job's ``step`` doesn't begin at 0."""
        if step != self._step and not self._has_stopped:
            self._step, self._steps_seen = step, self._steps_seen + 1
            self._peak = max(self._peak, peak_bytes())  # others reset it
            if self._clock is not None:
                self._clock.stop()
                self._has_stopped = True
            elif self._steps_seen > self._untimed and not a_clock_is_running():
                self._clock = WaitClock()
        if self._clock is None or not self._has_stopped or (shares := self._clock.shares()) is None:
            return None
        return describe(shares, self._peak, max(0, device_bytes() - self._peak), self._remedies)


def describe(shares: Mapping[Cause, float], peak: int, spare: int, remedies: Sequence[Remedy]) -> str:
    useful = [remedy for remedy in remedies if shares[remedy.cause] >= _WORTHWHILE and remedy.spare_bytes <= spare]
    best = max(useful, key=lambda remedy: shares[remedy.cause], default=None)
    advice = f"What would help most: {best.setting}" if best else "No setting would help much"
    return (
        f"spent {sum(shares.values()):.0%} of a step waiting on communication. "
        f"Memory peaked at {peak / 1e9:.3g} GB, with {spare / 1e9:.3g} GB spare. {advice}."
    )
