"""Judges whether two runs ended with the same weights.

The digests tell whether every bit is the same. The samples tell how far apart the weights are otherwise. That is
measured against how far training has moved them, since a few steps change a weight by a tiny share of its size.
"""

import collections
import math
from dataclasses import dataclass
from typing import NamedTuple

from .job import AnyJob, Run
from .verdict import NOISE_VARIES_BY, Verdict

_ROUNDING_IN_FP32, _ROUNDING_IN_16_BITS = 0.01, 0.2
_MOST_FOR_ONE_TENSOR = 0.5


class Gap(NamedTuple):
    """How far one run's last weights are from another's."""

    is_exact: bool
    share: float  # of the distance that training has moved the sampled weights
    outlier: str | None = None  # a tensor that the two runs have moved by very different distances


@dataclass
class _Distances:
    """Sums of absolute differences, over the sampled values of one tensor on all ranks."""

    count: int = 0
    moved: float = 0.0
    other_moved: float = 0.0
    apart: float = 0.0


def compare_weights(job: AnyJob, stock: Run, fixed: Run, again: Run | None = None) -> Verdict:
    """``again`` is a second run on stock."""
    for run, where in ((stock, "on stock DeepSpeed"), (fixed, "with the fixes")):
        if name := _first_not_finite(run):
            return Verdict(False, f"NOT COMPARABLE: {name} is not finite {where}")
    verdict = _judge(job, gap(stock, fixed), gap(stock, again) if again else None)
    if verdict.agree and any(result.weights.unread for result in stock.results):
        return Verdict(None, "CAN'T BE TOLD: some weights are on NVMe or in a tensor subclass, and weren't read")
    if verdict.agree and not any(tensor.moved for tensor in _distances(stock, stock).values()):
        return Verdict(None, "CAN'T BE TOLD: training has changed none of the sampled weights. Raise --steps")
    return verdict


def _judge(job: AnyJob, found: Gap, noise: Gap | None) -> Verdict:
    rounding = _ROUNDING_IN_16_BITS if job.rounds_to_16_bits else _ROUNDING_IN_FP32

    def is_rounding(one: Gap) -> bool:
        return one.share <= rounding and one.outlier is None

    if noise is not None and not noise.is_exact:
        both = f"Stock differs from itself {_by(noise)}, and the fixes from stock {_by(found)}"
        if is_rounding(noise) and is_rounding(found):
            return Verdict(True, f"equal within rounding, and the job isn't repeatable bit for bit. {both}")
        if not is_rounding(noise) or (found.outlier is None and found.share <= NOISE_VARIES_BY * noise.share):
            return Verdict(None, f"CAN'T BE TOLD: the job isn't repeatable. {both}")
        return Verdict(False, f"DIFFERENT, beyond rounding. {both}")
    if found.is_exact:
        return Verdict(True, f"equal bit for bit (after step {job.steps}, on {job.ranks_in_words})")
    if job.ranks > 2 and is_rounding(found):
        return Verdict(True, f"equal within rounding (they differ {_by(found)}, on {job.ranks_in_words})")
    repeats = ", though stock repeats its own" * (noise is not None)
    return Verdict(False, f"DIFFERENT ({_by(found)}, on {job.ranks_in_words}){repeats}")


def _by(found: Gap) -> str:
    if found.is_exact:
        return "in no bit"
    if not found.share:
        return "in last bits or outside the sample"
    amount = f"by {100 * found.share:.3g}% of what training changed" if math.isfinite(found.share) else "altogether"
    return f"{amount}, above all in {found.outlier}" if found.outlier else amount


def gap(one: Run, other: Run) -> Gap:
    if [result.weights.digest for result in one.results] == [result.weights.digest for result in other.results]:
        return Gap(True, 0.0)
    if _layout(one) != _layout(other) or _first_not_finite(one) or _first_not_finite(other):
        return Gap(False, math.inf)
    tensors = _distances(one, other)
    moved, apart = sum(each.moved for each in tensors.values()), sum(each.apart for each in tensors.values())
    if not moved:
        return Gap(False, math.inf if apart else 0.0)
    # A fault in one tensor of hundreds is lost in the sum. But Adam gives a full step in a random direction to a
    # tensor whose gradient is only rounding, such as the bias of attention's keys. So only its distance must match.
    usual = moved / sum(each.count for each in tensors.values() if each.moved)
    excess = {
        name: abs(each.other_moved - each.moved) / max(each.moved, usual * each.count)
        for name, each in tensors.items()
    }
    worst = max(excess, key=excess.__getitem__)
    return Gap(False, apart / moved, worst if excess[worst] > _MOST_FOR_ONE_TENSOR else None)


def _distances(one: Run, other: Run) -> dict[str, _Distances]:
    """Neighbouring numbers count as equal, since the least difference can tip a rounding."""
    tensors: dict[str, _Distances] = collections.defaultdict(_Distances)
    for own, others in zip(one.results, other.results, strict=True):
        for name, sample in own.weights.samples.items():
            tensor = tensors[name]
            tensor.count += len(sample.end)
            for start, end, other_end in zip(sample.start, sample.end, others.weights.samples[name].end, strict=True):
                if math.isfinite(start):
                    other_end = end if abs(other_end - end) <= sample.spacing * abs(end) else other_end
                    tensor.moved += abs(end - start)
                    tensor.other_moved += abs(other_end - start)
                    tensor.apart += abs(other_end - end)
    return tensors


def _layout(run: Run) -> list[dict[str, int]]:
    return [{name: len(sample.end) for name, sample in result.weights.samples.items()} for result in run.results]


def _first_not_finite(run: Run) -> str | None:
    """A value that began as an infinity, as in a mask, doesn't count."""
    for result in run.results:
        for name, sample in result.weights.samples.items():
            if any(math.isfinite(a) and not math.isfinite(b) for a, b in zip(sample.start, sample.end, strict=True)):
                return name
    return None
