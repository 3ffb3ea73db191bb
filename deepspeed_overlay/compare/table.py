"""Lays out the job and the two runs for the user."""

import statistics
from collections.abc import Iterator

from .job import STEPS, TIMED_STEPS, Job, Run
from .losses import Verdict


def describe(job: Job) -> str:
    model, machine = job.model, job.machine
    name = (model.source or "a small built-in Llama") + ("" if model.pretrained else ", random weights")
    place = f"{min(machine.cards, job.ranks)} x {machine.name}" if machine.cards else "the CPU"
    batch = f"{job.config['train_micro_batch_size_per_gpu']} x {model.sequence_length} random tokens"
    return (
        f"Model: {name}\n"
        f"Job:   ZeRO-{job.stage}, {job.dtype}, {job.config['optimizer']['type']}, {job.ranks} ranks on {place}, "
        f"{STEPS} steps, micro-batches of {batch}, accumulation {job.config['gradient_accumulation_steps']}"
    )


def format_table(job: Job, stock: Run, fixed: Run, verdict: Verdict) -> str:
    return "\n".join(f"{label:<13}{text}".rstrip() for label, text in _rows(job, stock, fixed, verdict))


def _rows(job: Job, stock: Run, fixed: Run, verdict: Verdict) -> Iterator[tuple[str, str]]:
    yield "", _columns("stock", "with fixes")
    for label, index in (("First loss", 0), ("Last loss", -1)):
        means = (statistics.fmean(result.losses[index] for result in run.results) for run in (stock, fixed))
        yield label, _columns(*(f"{mean:.6f}" for mean in means))
    yield "Peak memory", _memory(job, stock, fixed)
    yield "Step time", _step_time(job, stock, fixed)
    yield "Losses", verdict.text
    if skipped := max(result.skipped_steps for result in stock.results):
        yield "", f"fp16 overflow skipped {skipped} of the {STEPS} updates, and the losses say nothing about those"
    for index, line in enumerate(fixed.fixes or [_why_no_fix(job)]):
        yield "" if index else "Fix", line
    if not job.machine.cards:
        yield "Overlap", "not measured: a CPU has no streams to overlap"


def _memory(job: Job, stock: Run, fixed: Run) -> str:
    before, after = (max(result.peak_bytes or 0 for result in run.results) for run in (stock, fixed))
    if not before or not after:
        return "not measured: this system can't reset a process's peak resident memory"
    what = "active GPU memory" if job.machine.cards else "resident memory, libraries included"
    return _columns(f"{before / 1e6:,.0f} MB", f"{after / 1e6:,.0f} MB", f"{_change(before, after)}  per rank; {what}")


def _step_time(job: Job, stock: Run, fixed: Run) -> str:
    if job.shares_cards:
        return "not measured: ranks that share a card take turns on it"
    before, after = (max(result.step_seconds for result in run.results) for run in (stock, fixed))
    what = f"median of the last {TIMED_STEPS}" + ("" if job.machine.cards else "; no guide to a GPU's")
    return _columns(f"{before * 1e3:,.0f} ms", f"{after * 1e3:,.0f} ms", f"{_change(before, after)}  {what}")


def _why_no_fix(job: Job) -> str:
    if job.stage:
        return f"none: with this config DeepSpeed runs ZeRO-{job.stage} through an optimizer that no fix covers"
    return "none: the config sets no ZeRO stage from 1 to 3"


def _columns(stock: str, fixed: str, remark: str = "") -> str:
    return f"{stock:>10}{fixed:>13}  {remark}"


def _change(before: float, after: float) -> str:
    return f"{round(100 * (after / before - 1)):+4d}%"
