# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Logs one line on an early step: what it waited for, the memory, and the setting that would help most."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from deepspeed import comm as dist

from ..common.engine_log import report
from ..common.memory import bytes_allowed, device_bytes, peak_bytes
from ..common.settings import Share
from ..common.streams import is_capturing
from ..common.wait_clock import Cause, WaitClock
from .late_ranks import Blame, WaitsOfAllRanks
from .monitor import Gauge, Monitoring

_STEPS_TO_SETTLE = 3  # by then ZeRO-3 has its plan, and has filled its memory budget
_STEPS_TO_RECORD = 7  # the ranks write their files at different speeds, and the step after that waits for the slowest
_WORTHWHILE = 0.03  # of a step
RECOMPUTED_SHARE = 0.25  # of compute: a recomputation is one forward, and a backward costs two

_engines_by_name: Counter[str] = Counter()


class Remedy(NamedTuple):
    """A setting that would shorten one kind of wait, or with no ``cause`` the recomputation."""

    cause: Cause | None
    setting: str
    spare_bytes: int = 0  # that it takes
    would_help: Callable[[], bool] = lambda: True  # asked once the job has run


def larger_budget(engine: Any, cause: Cause | None, would_help: Callable[[], bool]) -> Remedy:
    """It is advised only if a fifth of the device is spare, and any budget in force is under 80% of it."""
    setting = engine._config.zero_overlay.memory_budget
    is_larger = setting is None or bytes_allowed(setting) < bytes_allowed(Share(0.8))
    advice = '"zero_overlay": {"memory_budget": "85%"}'
    return Remedy(cause, advice, bytes_allowed(Share(0.2)), lambda: is_larger and would_help())


def watch_first_steps(engine: Any, remedies: Sequence[Remedy]) -> None:
    """Of the ``remedies`` for one cause, the best comes first."""
    group = engine.seq_data_parallel_group
    numel = sum(getattr(param, "ds_numel", param.numel()) for param in engine.module.parameters())
    name = f"{getattr(group, 'group_name', '')}/{numel}"  # some rank may have had the fix for other engines too
    _engines_by_name[name] += 1
    engine._first_steps = _FirstSteps(list(remedies), group, f"{name}/{_engines_by_name[name]}")
    engine._monitoring = Monitoring() if dist.get_rank() == 0 and engine._config.monitor_config.enabled else None


def add_remedy(engine: Any, remedy: Remedy) -> None:
    if (watch := vars(engine).get("_first_steps")) is not None:
        watch.remedies.append(remedy)


def add_gauge(engine: Any, gauge: Gauge) -> None:
    if (monitoring := vars(engine).get("_monitoring")) is not None:
        monitoring.gauges.append(gauge)


def note_forward(engine: Any) -> None:
    """Call as the engine's forward begins."""
    if torch.compiler.is_compiling():
        return
    watch, monitoring = vars(engine).get("_first_steps"), vars(engine).get("_monitoring")
    if (watch is None and monitoring is None) or is_capturing():
        return
    if monitoring is not None:
        monitoring.at_forward(engine)
    # Until fp16 stops overflowing, the optimizer has no state, and the peak would be too low.
    if watch is not None and (line := watch.at_forward(engine.global_steps - engine.skipped_steps)) is not None:
        engine._first_steps = None
        if line:
            report(engine, line)


class _FirstSteps:
    """The state of one engine's early steps on one rank, until one of them has been timed and logged."""

    def __init__(self, remedies: list[Remedy], group: Any, name: str) -> None:
        self.remedies = remedies
        self._group, self._name = group, name
        self._untimed = _STEPS_TO_RECORD if os.environ.get("DS_OVERLAY_RECORD") else _STEPS_TO_SETTLE
        self._step: int | None = None
        self._steps_seen = self._peak = 0
        self._clock: WaitClock | None = None
        self._all_ranks: WaitsOfAllRanks | None = None
        self._shares: Mapping[Cause, float] | None = None  # of the timed step, once they are known

    def at_forward(self, step: int) -> str | None:
        """None until the line is known. Other ranks than 0 then get an empty one. ``step`` needn't begin at 0."""
        is_new_step, self._step = step != self._step, step
        self._steps_seen += is_new_step
        since_timed = self._steps_seen - self._untimed - 1
        if since_timed <= 1 and is_new_step:
            self._peak = max(self._peak, peak_bytes())  # others reset it
        if since_timed < 0:
            return None
        if self._clock is None or self._all_ranks is None:
            self._clock, self._all_ranks = WaitClock(), WaitsOfAllRanks(self._group, f"{self._name}/{step}")
            return None
        if since_timed == 0:
            self._clock.next_lap()
            return None
        if since_timed == 1 and is_new_step:
            self._clock.stop()
        if self._shares is None and (by_lap := self._clock.shares_by_lap()) is not None:
            self._shares = self._clock.shares()
            self._all_ranks.post([sum(lap.values()) for lap in by_lap])
        if self._shares is None:
            return None
        if dist.get_rank() != 0:
            return ""
        if (blame := self._all_ranks.collect()) is None and self._all_ranks.has_peers:
            return None
        return describe(self._shares, blame, self._peak, max(0, device_bytes() - self._peak), self.remedies)


def describe(
    shares: Mapping[Cause, float], blame: Blame | None, peak: int, spare: int, remedies: Sequence[Remedy]
) -> str:
    """``shares`` are this rank's waits. No setting shortens the part of them that is for a late rank."""
    own = sum(shares.values())
    waited, link = (own, own) if blame is None else (blame.link + blame.late, blame.link)
    savings: dict[Cause | None, float] = {cause: share * link / (own or 1) for cause, share in shares.items()}
    savings[None] = RECOMPUTED_SHARE * (1 - waited)
    fitting = (remedy for remedy in remedies if savings[remedy.cause] >= _WORTHWHILE and remedy.spare_bytes <= spare)
    best = max((each for each in fitting if each.would_help()), key=lambda each: savings[each.cause], default=None)
    advice = f"What would help most: {best.setting}" if best else "No setting would help much"
    return (
        f"spent {waited:.0%} of a step waiting on communication{_for_what(blame) if waited >= _WORTHWHILE else ''}. "
        f"Memory peaked at {peak / 1e9:.3g} GB, with {spare / 1e9:.3g} GB spare. {advice}."
    )


def _for_what(blame: Blame | None) -> str:
    if dist.is_initialized() and dist.get_world_size() == 1:
        return " with the host"
    if blame is None:
        return ", for the link or for a late rank"
    if blame.late < _WORTHWHILE:
        return ", for the link"
    late = "ranks that were late in turn" if blame.late_rank is None else f"rank {blame.late_rank}, which was late"
    return f": {blame.link:.0%} for the link, and {blame.late:.0%} for {late}"
