"""What the ranks are asked to do, and what they hand back."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..fixes.common.settings import BLOCK, required
from ..observe import WARM_UP_STEPS

MEMORY_STEPS = WARM_UP_STEPS
TIMED_STEPS = 3
STEPS = MEMORY_STEPS + TIMED_STEPS
PROGRESS = "compare: "  # marks the lines of a rank's log that say how far it has come


@dataclass(frozen=True)
class Model:
    """The model that the built-in job trains, and the length of its sequences."""

    source: str | None  # a hub name or a folder, or None for the built-in model
    pretrained: bool
    hidden_size: int
    vocabulary: int
    sequence_length: int
    checkpointing: bool = False
    lora_rank: int | None = None


@dataclass(frozen=True)
class Machine:
    """The devices on which a comparison runs."""

    cards: int  # 0 to train on the CPU
    name: str = "CPU"
    has_bf16: bool = False


class AnyJob:
    """What is known of a job, whether it is the built-in one or a user's command."""

    machine: Machine
    config: dict[str, Any]
    ranks: int
    steps: int

    @property
    def shares_cards(self) -> bool:
        return 0 < self.machine.cards < self.ranks

    @property
    def stage(self) -> int:
        return int(self.config.get("zero_optimization", {}).get("stage", 0))

    @property
    def dtype(self) -> str:
        if self.config.get("fp16", {}).get("enabled"):
            return "float16"
        return "bfloat16" if self.config.get("bf16", {}).get("enabled") else "float32"


@dataclass(frozen=True)
class Job(AnyJob):
    """Our own training loop."""

    model: Model
    machine: Machine
    config: dict[str, Any]
    ranks: int
    steps: int = STEPS


@dataclass(frozen=True)
class CommandJob(AnyJob):
    """The user's, as its ranks have described it."""

    command: tuple[str, ...]
    machine: Machine
    config: dict[str, Any]
    ranks: int
    steps: int


@dataclass(frozen=True)
class RankResult:
    """What one rank has measured in one run."""

    losses: list[float]  # one per micro-batch
    peak_bytes: int | None
    step_seconds: float  # the median of step_times, or 0
    skipped_steps: int
    step_times: Sequence[float] = ()

    @classmethod
    def measured(
        cls, losses: list[float], peak_bytes: int | None, step_times: list[float], skipped_steps: int
    ) -> "RankResult":
        return cls(losses, peak_bytes, statistics.median(step_times or [0]), skipped_steps, step_times)


@dataclass(frozen=True)
class Run:
    """One run of a job, on stock or with the fixes: the ranks' results, and what the fixes logged."""

    results: list[RankResult]
    fixes: list[str]  # what rank 0 logged about them

    @property
    def peak_bytes(self) -> int:
        """Of the fullest rank, or 0."""
        return max(result.peak_bytes or 0 for result in self.results)

    @property
    def skipped_steps(self) -> int:
        return max(result.skipped_steps for result in self.results)

    @property
    def step_times(self) -> Sequence[float]:
        """Of the slowest rank. Empty if no step was timed."""
        slowest = max(self.results, key=lambda result: result.step_seconds)
        return slowest.step_times or [slowest.step_seconds] * bool(slowest.step_seconds)


def switch(fixes: bool) -> str:
    """The value of DS_OVERLAY for a run."""
    return "0" if not fixes else "require" if required() else "1"


def fixes_logged(log: Path) -> list[str]:
    """A launcher may put something in front of each line."""
    pattern = rf"(?:\[Rank \d+\] {BLOCK}|deepspeed-overlay): (.*)"
    return list(dict.fromkeys(re.findall(pattern, log.read_text(errors="replace"))))
