"""What the ranks are asked to do, and what they hand back."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..fixes.common.settings import BLOCK, BUDGET_VARIABLE, required
from ..observe import WARM_UP_STEPS

TIMED_STEPS = 3
STEPS = WARM_UP_STEPS + TIMED_STEPS
WARM_UP_STEPS_OF_A_BUDGET = 6  # it measures the peak, tries the blocks and times a step before it settles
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
    warm_up: int  # the steps that aren't timed

    @property
    def ranks_in_words(self) -> str:
        return "1 rank" if self.ranks == 1 else f"{self.ranks} ranks"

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

    @property
    def rounds_to_16_bits(self) -> bool:
        autocast = (self.config.get("torch_autocast") or {}).get("enabled")
        narrow_sums = self.config.get("communication_data_type") not in (None, "fp32")
        return bool(self.dtype != "float32" or autocast or narrow_sums)


@dataclass(frozen=True)
class Job(AnyJob):
    """Our own training loop."""

    model: Model
    machine: Machine
    config: dict[str, Any]
    ranks: int
    steps: int = STEPS
    warm_up: int = WARM_UP_STEPS


@dataclass(frozen=True)
class CommandJob(AnyJob):
    """The user's, as its ranks have described it."""

    command: tuple[str, ...]
    machine: Machine
    config: dict[str, Any]
    ranks: int
    steps: int
    warm_up: int = WARM_UP_STEPS


class Sample(NamedTuple):
    """Some values of one tensor, before the first update and after the last."""

    spacing: float  # between neighbouring numbers of its dtype, relative to their size
    start: Sequence[float]
    end: Sequence[float]


@dataclass(frozen=True)
class Weights:
    """What one rank tells of the weights that it holds after the last step."""

    digest: str = ""
    samples: Mapping[str, Sample] = field(default_factory=dict)  # by the tensor's name
    unread: int = 0  # tensors


@dataclass(frozen=True)
class RankResult:
    """What one rank has measured in one run."""

    losses: list[float]  # one per micro-batch
    peak_bytes: int | None
    step_seconds: float  # the median of step_times, or 0
    skipped_steps: int
    step_times: Sequence[float] = ()
    step_losses: Sequence[float | None] = ()  # as a script would log them. None where a step had no backward.
    weights: Weights = Weights()
    has_the_fix: bool = False  # for the job's stage

    @classmethod
    def measured(cls, step_times: list[float], weights: dict[str, Any], **rest: Any) -> "RankResult":
        """From the results of a ``Meter``."""
        samples = {name: Sample(*sample) for name, sample in weights["samples"].items()}
        own = Weights(weights["digest"], samples, weights["unread"])
        return cls(step_seconds=statistics.median(step_times or [0]), step_times=step_times, weights=own, **rest)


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
    def step_losses(self) -> list[float | None]:
        """The mean of the ranks that have one. In a pipeline those are the last stage's."""
        steps = zip(*(result.step_losses for result in self.results), strict=True)
        known = ([loss for loss in step if loss is not None] for step in steps)
        return [sum(losses) / len(losses) if losses else None for losses in known]

    @property
    def step_times(self) -> Sequence[float]:
        """Of the slowest rank. Empty if no step was timed."""
        slowest = max(self.results, key=lambda result: result.step_seconds)
        return slowest.step_times or [slowest.step_seconds] * bool(slowest.step_seconds)


def switch(fixes: bool) -> str:
    """The value of DS_OVERLAY for a run."""
    return "0" if not fixes else "require" if required() else "1"


def run_variables(fixes: bool, budget: str | None) -> dict[str, str]:
    """What tells one run's environment from another's."""
    return {"DS_OVERLAY": switch(fixes), **({} if budget is None else {BUDGET_VARIABLE: budget})}


def fixes_logged(log: Path) -> list[str]:
    """A launcher may put something in front of each line."""
    pattern = rf"(?:\[Rank \d+\] {BLOCK}|deepspeed-overlay): (.*)"
    return list(dict.fromkeys(re.findall(pattern, log.read_text(errors="replace"))))
