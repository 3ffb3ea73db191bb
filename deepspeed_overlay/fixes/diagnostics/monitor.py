# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Sends the time waited, the peak and what the budget holds to DeepSpeed's monitors, every ``steps_per_print`` steps.

Only that step is timed, by events on its stream. They are read once they have passed, so the host waits for nothing.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ..common.memory import peak_bytes
from ..common.wait_clock import WaitClock

_USUAL_STEPS = 100  # where the config prints nothing, as under the Trainer

Gauge = Callable[[], Mapping[str, float]]


class Monitoring:
    """The steps of one engine on rank 0 that are being timed for its monitors."""

    def __init__(self) -> None:
        self.gauges: list[Gauge] = [lambda: {"peak_gb": peak_bytes() / 1e9}]
        self._step: int | None = None
        self._clock: WaitClock | None = None
        self._unsent: list[tuple[WaitClock, dict[str, float], int]] = []  # with the gauges' values, and the samples

    def at_forward(self, engine: Any) -> None:
        if engine.global_steps != self._step:
            self._step = engine.global_steps
            if self._clock is not None:
                self._clock.stop()
                values = {name: value for gauge in self.gauges for name, value in gauge().items()}
                self._unsent.append((self._clock, values, engine.global_samples))
            every = engine.steps_per_print()
            is_due = (engine.global_steps + 1) % (every if every and math.isfinite(every) else _USUAL_STEPS) == 0
            self._clock = WaitClock() if is_due else None
        while self._unsent and (shares := self._unsent[0][0].shares()) is not None:
            _, values, samples = self._unsent.pop(0)
            values["waited_percent"] = 100 * sum(shares.values())
            engine.monitor.write_events([(f"Train/Overlay/{name}", value, samples) for name, value in values.items()])
