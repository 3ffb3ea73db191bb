"""Puts the verdicts on a job's runs together, and gives the exit code."""

from collections.abc import Mapping
from typing import NamedTuple

from .job import CommandJob, Job, Run
from .losses import compare_losses
from .verdict import Verdict
from .weights import compare_weights

AGREE, DIFFER, ERROR, CANT_BE_TOLD, FIX_WAS_OFF = range(5)


class Verdicts(NamedTuple):
    """How one run with the fixes compares with stock."""

    losses: Verdict
    weights: Verdict


class Comparison:
    """A job's runs by name: ``stock``, ``fixes``, and perhaps ``budget`` and ``stock_again``."""

    def __init__(self, job: Job | CommandJob, runs: Mapping[str, Run], budget: str | None = None) -> None:
        self.job, self.runs, self.budget = job, runs, budget
        stock, again = runs["stock"], runs.get("stock_again")
        self.verdicts = {
            name: Verdicts(compare_losses(job, stock, run, again), compare_weights(job, stock, run, again))
            for name, run in runs.items()
            if name in ("fixes", "budget")
        }

    @property
    def agree(self) -> bool | None:
        """None if it can't be told."""
        answers = {verdict.agree for verdicts in self.verdicts.values() for verdict in verdicts}
        return False if False in answers else None if None in answers else True

    @property
    def has_the_fix(self) -> bool:
        """Whether the fix for the job's stage was on, on every rank."""
        return all(result.has_the_fix for name in self.verdicts for result in self.runs[name].results)

    @property
    def exit_code(self) -> int:
        if not self.agree:
            return CANT_BE_TOLD if self.agree is None else DIFFER
        return AGREE if self.has_the_fix else FIX_WAS_OFF
