"""Which launcher runs which jobs, and where their files go."""

from pathlib import Path
from typing import NamedTuple

RANKS = 2
SYSTEMS = ("stock", "fixed")

# Launcher -> (workflow, ZeRO stage). Launches start in this order, and "resume" waits for those of "trainer".
JOBS = {
    "deepspeed": [("trainer", 2), ("trainer", 3), ("dpo", 2), ("dpo", 3)],
    "accelerate": [("own_loop", 2), ("own_loop", 3), ("generation", 3), ("untied_dpo", 3)],
    "torchrun": [("settings", 3), ("lora", 2), ("lora", 3), ("resume", 2), ("resume", 3)],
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
        (launcher,) = (name for name, jobs in JOBS.items() if (self.workflow, self.stage) in jobs)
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
