"""Judges whether two runs trained alike."""

import math
from typing import NamedTuple

from .job import Job, Run


class Verdict(NamedTuple):
    agree: bool
    text: str


def compare_losses(job: Job, stock: Run, fixed: Run) -> Verdict:
    expected, actual = ([loss for result in run.results for loss in result.losses] for run in (stock, fixed))
    for losses, where in ((expected, "on stock DeepSpeed"), (actual, "with the fixes")):
        if not all(map(math.isfinite, losses)):
            return Verdict(False, f"NOT COMPARABLE: a loss is not finite {where}")
    largest = max(abs(one - other) for one, other in zip(expected, actual, strict=True))
    if largest == 0:
        return Verdict(True, f"equal bit for bit (all {len(expected)}, on {job.ranks} ranks)")
    # Two terms have one sum. The order of more depends on an element's place in its collective.
    if job.ranks > 2 and largest <= _rounding(job) * max(map(abs, expected)):
        return Verdict(True, f"equal within rounding (largest difference {largest:.1e}, on {job.ranks} ranks)")
    return Verdict(False, f"DIFFERENT (largest difference {largest:.1e}, on {job.ranks} ranks)")


def _rounding(job: Job) -> float:
    """The share of a loss that a few steps of rounding can account for."""
    autocast = (job.config.get("torch_autocast") or {}).get("enabled")
    narrow_sums = job.config.get("communication_data_type") not in (None, "fp32")
    return 5e-3 if job.dtype != "float32" or autocast or narrow_sums else 1e-4
