"""The comparison as ``--json`` gives it. docs/own-job.md describes the keys."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

from ..versions import versions
from .comparison import Comparison
from .job import Run
from .losses import difference
from .table import why_no_step_time
from .weights import gap


def summarize(comparison: Comparison, notes: Sequence[str]) -> dict[str, Any]:
    job, budget = comparison.job, comparison.budget
    return {
        "versions": versions(),
        "job": {**dataclasses.asdict(job), "stage": job.stage, "dtype": job.dtype},
        "runs": {name: _run(run, is_timed=not why_no_step_time(job)) for name, run in comparison.runs.items()},
        **_beside_stock(comparison, "fixes"),
        "fix_was_on": comparison.has_the_fix,
        "budget": None if budget is None else {"memory_budget": budget, **_beside_stock(comparison, "budget")},
        "notes": list(notes),
    }


def _beside_stock(comparison: Comparison, name: str) -> dict[str, Any]:
    stock, run, again = comparison.runs["stock"], comparison.runs[name], comparison.runs.get("stock_again")
    losses, weights = comparison.verdicts[name]
    found = gap(stock, run)
    return {
        "losses": {
            "match": losses.agree,
            "repeatable": again and difference(stock, again) == 0,
            "largest_difference": _number(difference(stock, run)),
            "verdict": losses.text,
        },
        "weights": {
            "match": weights.agree,
            "repeatable": again and gap(stock, again).is_exact,
            "same_bits": found.is_exact,
            "relative_difference": _number(found.share),
            "verdict": weights.text,
        },
        "fixes": run.fixes,
    }


def _run(run: Run, is_timed: bool) -> dict[str, Any]:
    times = [1e3 * seconds for seconds in run.step_times]
    return {
        "step_ms": {"median": statistics.median(times), "min": min(times), "max": max(times)} if is_timed else None,
        "peak_bytes": run.peak_bytes or None,
        "losses_by_rank": [list(map(_number, result.losses)) for result in run.results],
        "step_losses": list(map(_number, run.step_losses)),
        "weight_digests": [result.weights.digest for result in run.results],
        "skipped_steps": run.skipped_steps,
    }


def _number(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
