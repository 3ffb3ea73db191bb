"""Lays out the job and its runs for the user."""

import shlex
import statistics
from collections.abc import Iterable, Iterator, Sequence

from ..observe import WARM_UP_STEPS
from .job import AnyJob, CommandJob, Job, Run
from .losses import Verdict


def describe(job: Job | CommandJob) -> str:
    machine, size = job.machine, job.config["train_micro_batch_size_per_gpu"]
    if isinstance(job, CommandJob):
        subject, how, batch = f"Ran:   {shlex.join(job.command)}", job.dtype, size
    else:
        model = job.model
        extras = {"random weights": not model.pretrained, f"LoRA of rank {model.lora_rank}": model.lora_rank}
        extras["checkpointing"] = model.checkpointing
        subject = "Model: " + ", ".join([model.source or "a small built-in Llama", *filter(extras.get, extras)])
        how = f"{job.dtype}, {job.config['optimizer']['type']}"
        batch = f"{size} x {model.sequence_length} random tokens"
    place = f"{min(machine.cards, job.ranks)} x {machine.name}" if machine.cards else "the CPU"
    return (
        f"{subject}\nJob:   ZeRO-{job.stage}, {how}, {job.ranks} ranks on {place}, "
        f"{job.steps} steps, micro-batches of {batch}, accumulation {job.config['gradient_accumulation_steps']}"
    )


def format_table(job: AnyJob, stock: Run, fixed: Run, verdict: Verdict, again: Run | None = None) -> str:
    runs = [stock, fixed, *filter(None, [again])]
    return "\n".join(f"{label:<13}{text}".rstrip() for label, text in _rows(job, runs, verdict))


def _rows(job: AnyJob, runs: Sequence[Run], verdict: Verdict) -> Iterator[tuple[str, str]]:
    stock, fixed, *_ = runs
    yield "", _columns(["stock", "with fixes", "stock again"][: len(runs)])
    for label, index in (("First loss", 0), ("Last loss", -1)):
        losses = [[result.losses[index] for result in run.results if result.losses] for run in runs]
        if all(losses):  # a pipeline has them only in its last stage
            yield label, _columns(f"{sum(own) / len(own):.6f}" for own in losses)
    yield "Peak memory", _memory(job, runs)
    yield from _step_time(job, runs)
    yield "Losses", verdict.text
    if skipped := stock.skipped_steps:
        yield "", f"fp16 overflow skipped {skipped} of the {job.steps} updates, and the losses say nothing about those"
    for index, line in enumerate(fixed.fixes or [_why_no_fix(job)]):
        yield "" if index else "Fix", line
    if not job.machine.cards:
        yield "Overlap", "not measured: a CPU has no streams to overlap"


def _memory(job: AnyJob, runs: Sequence[Run]) -> str:
    peaks = [run.peak_bytes for run in runs]
    if not all(peaks):
        return "not measured: this system can't reset a process's peak resident memory"
    what = "active GPU memory" if job.machine.cards else "resident memory, libraries included"
    return _columns((f"{peak / 1e6:,.0f} MB" for peak in peaks), f"{_change(*peaks[:2])}  per rank; {what}")


def why_no_step_time(job: AnyJob) -> str | None:
    if job.shares_cards:
        return "ranks that share a card take turns on it"
    return f"the first {WARM_UP_STEPS} steps aren't timed" if job.steps <= WARM_UP_STEPS else None


def _step_time(job: AnyJob, runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    if reason := why_no_step_time(job):
        yield "Step time", f"not measured: {reason}"
        return
    times = [[1e3 * seconds for seconds in run.step_times] for run in runs]
    medians = [statistics.median(own) for own in times]
    digits = 1 if min(medians) < 10 else 0
    what = f"median of the last {job.steps - WARM_UP_STEPS}" + ("" if job.machine.cards else "; no guide to a GPU's")
    yield "Step time", _columns((f"{ms:,.{digits}f} ms" for ms in medians), f"{_change(*medians[:2])}  {what}")
    on_stock = [ms for own in (times[0], *times[2:]) for ms in own]
    doubt = "the change is within stock's own spread" * (min(on_stock) <= medians[1] <= max(on_stock))
    yield "  spread", _columns((f"{min(own):,.{digits}f}-{max(own):,.{digits}f} ms" for own in times), doubt)


def _why_no_fix(job: AnyJob) -> str:
    if job.stage:
        return f"none that the log shows: `ds_overlay status --config` says what ZeRO-{job.stage} gets"
    return "none: the config sets no ZeRO stage from 1 to 3"


def _columns(cells: Iterable[str], remark: str = "") -> str:
    return f"{' '.join(f'{cell:>14}' for cell in cells)}  {remark}"


def _change(before: float, after: float) -> str:
    return f"{round(100 * (after / before - 1)):+4d}%"
