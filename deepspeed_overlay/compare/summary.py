"""The comparison as ``--json`` gives it. docs/own-job.md describes the keys."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ..versions import versions
from .job import CommandJob, Job, Run
from .losses import Verdict, difference
from .table import why_no_step_time


def summarize(
    job: Job | CommandJob, runs: Mapping[str, Run], verdict: Verdict, notes: Sequence[str]
) -> dict[str, Any]:
    again = runs.get("stock_again")
    return {
        "versions": versions(),
        "job": {**dataclasses.asdict(job), "stage": job.stage, "dtype": job.dtype},
        "runs": {name: _run(run, is_timed=not why_no_step_time(job)) for name, run in runs.items()},
        "losses": {
            "match": verdict.agree,
            "repeatable": again and difference(runs["stock"], again) == 0,
            "largest_difference": _number(difference(runs["stock"], runs["fixes"])),
            "verdict": verdict.text,
        },
        "fixes": runs["fixes"].fixes,
        "notes": list(notes),
    }


def _run(run: Run, is_timed: bool) -> dict[str, Any]:
    times = [1e3 * seconds for seconds in run.step_times]
    return {
        "step_ms": {"median": statistics.median(times), "min": min(times), "max": max(times)} if is_timed else None,
        "peak_bytes": run.peak_bytes or None,
        "losses_by_rank": [list(map(_number, result.losses)) for result in run.results],
        "skipped_steps": run.skipped_steps,
    }


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None
