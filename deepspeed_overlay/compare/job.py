"""What the ranks are asked to do, and what they hand back."""

from dataclasses import dataclass
from typing import Any

MEMORY_STEPS = 3  # ZeRO-3 records its trace in the second micro-batch, and first follows it in the third
TIMED_STEPS = 3
STEPS = MEMORY_STEPS + TIMED_STEPS
PROGRESS = "compare: "  # marks the lines of a rank's log that say how far it has come


@dataclass(frozen=True)
class Model:
    source: str | None  # a hub name or a folder, or None for the built-in model
    pretrained: bool
    hidden_size: int
    vocabulary: int
    sequence_length: int


@dataclass(frozen=True)
class Machine:
    cards: int  # 0 to train on the CPU
    name: str = "CPU"
    has_bf16: bool = False


@dataclass(frozen=True)
class Job:
    model: Model
    machine: Machine
    config: dict[str, Any]
    ranks: int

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
class RankResult:
    losses: list[float]  # one per micro-batch
    peak_bytes: int | None
    step_seconds: float
    skipped_steps: int


@dataclass(frozen=True)
class Run:
    results: list[RankResult]
    fixes: list[str]  # what rank 0 logged about them
