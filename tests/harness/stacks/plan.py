"""Which launcher runs which jobs, and where their files go."""

from pathlib import Path
from typing import NamedTuple

RANKS = 2
SYSTEMS = ("stock", "fixed")

_TRAINER = [("trainer", 2), ("trainer", 3), ("dpo", 2), ("dpo", 3)]
_LOOPS = [("own_loop", 2), ("own_loop", 3), ("generation", 3), ("untied_dpo", 3)]
_LATER = [(workflow, stage) for workflow in ("lora", "budgeted_trainer", "resume") for stage in (2, 3)]

# (system, launcher) -> (workflow, ZeRO stage). Launches start in this order, and "resume" waits for the other system's
# "trainer". Stock is only the reference, so it goes without the `deepspeed` launcher, which is the slowest to start.
JOBS = {
    ("fixed", "deepspeed"): _TRAINER,
    ("stock", "torchrun"): _TRAINER + _LATER,
    ("fixed", "accelerate"): _LOOPS,
    ("stock", "accelerate"): _LOOPS,
    ("fixed", "torchrun"): [("settings", 3), *_LATER],
}


class Job(NamedTuple):
    root: Path
    system: str
    workflow: str
    stage: int

    @property
    def folder(self):
        return self.root / f"{self.system}-{self.workflow}-{self.stage}"

    @property
    def model(self):
        return model_in(self.root)

    @property
    def log(self):
        job = self.workflow, self.stage
        (launcher,) = (name for (system, name), jobs in JOBS.items() if system == self.system and job in jobs)
        return log_of(self.root, launcher, self.system)

    def record(self, rank):
        return self.folder / f"rank{rank}.json"


def model_in(root):
    return root / "model"


def log_of(root, launcher, system):
    return root / f"{system}-{launcher}.log"


def end_mark(log):
    """Exists once the launch that wrote `log` is over, however it ended."""
    return log.with_suffix(".ended")
