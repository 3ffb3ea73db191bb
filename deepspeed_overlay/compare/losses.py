"""Judges whether two runs had the same losses."""

import math

from .job import AnyJob, Run
from .verdict import NOISE_VARIES_BY, Verdict


def compare_losses(job: AnyJob, stock: Run, fixed: Run, again: Run | None = None) -> Verdict:
    """``again`` is a second run on stock."""
    expected, actual = _losses(stock), _losses(fixed)
    if not expected:
        return Verdict(None, "not compared: the job calls neither engine.backward() nor loss.backward()")
    for losses, where in ((expected, "on stock DeepSpeed"), (actual, "with the fixes")):
        if not all(map(math.isfinite, losses)):
            return Verdict(False, f"NOT COMPARABLE: a loss is not finite {where}")
    if (skipped := stock.skipped_steps) != fixed.skipped_steps and skipped == (again or stock).skipped_steps:
        counts = f"{skipped} updates on stock, and {fixed.skipped_steps} with the fixes"
        return Verdict(False, f"DIFFERENT: fp16 overflow skipped {counts}")
    verdict = _judge(job, stock, fixed, again)
    if verdict.agree and job.steps - skipped < 2:
        return Verdict(None, "CAN'T BE TOLD: it takes two updates for a loss to show one. Raise --steps")
    return verdict


def _judge(job: AnyJob, stock: Run, fixed: Run, again: Run | None) -> Verdict:
    expected = _losses(stock)
    largest, rounding = difference(stock, fixed), _rounding(job) * max(map(abs, expected))
    if noise := difference(stock, again or stock):
        both = f"Stock differs from itself by up to {noise:.1e}, and the fixes from stock by {largest:.1e}"
        if max(noise, largest) <= rounding:
            return Verdict(True, f"equal within rounding, and the job isn't repeatable bit for bit. {both}")
        if noise > rounding or largest <= NOISE_VARIES_BY * noise:
            return Verdict(None, f"CAN'T BE TOLD: the job isn't repeatable. {both}. Seed it, and let no run resume")
        return Verdict(False, f"DIFFERENT, beyond rounding. {both}")
    if largest == 0:
        return Verdict(True, f"equal bit for bit (all {len(expected)}, on {job.ranks_in_words})")
    # Two terms have one sum. The order of more depends on an element's place in its collective.
    if job.ranks > 2 and largest <= rounding:
        return Verdict(True, f"equal within rounding (largest difference {largest:.1e}, on {job.ranks} ranks)")
    repeats = ", though stock repeats its own" * (again is not None)
    return Verdict(False, f"DIFFERENT (largest difference {largest:.1e}, on {job.ranks_in_words}){repeats}")


def difference(one: Run, other: Run) -> float:
    """The largest between two losses."""
    if len(_losses(one)) != len(_losses(other)):
        return math.inf
    gaps = (abs(a - b) for a, b in zip(_losses(one), _losses(other), strict=True))
    return max((gap if math.isfinite(gap) else math.inf for gap in gaps), default=0)


def _losses(run: Run) -> list[float]:
    return [loss for result in run.results for loss in result.losses]


def _rounding(job: AnyJob) -> float:
    """The share of a loss that a few steps of rounding can account for."""
    return 5e-3 if job.rounds_to_16_bits else 1e-4
