"""Lays out the job and its runs for the user."""

import shlex
import statistics
from collections.abc import Iterable, Iterator, Mapping

from .comparison import Comparison
from .job import AnyJob, CommandJob, Job, Run

_HEADINGS = {"stock": "stock", "fixes": "with fixes", "budget": "with budget", "stock_again": "stock again"}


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
        f"{subject}\nJob:   ZeRO-{job.stage}, {how}, {job.ranks_in_words} on {place}, "
        f"{job.steps} steps, micro-batches of {batch}, accumulation {job.config['gradient_accumulation_steps']}"
    )


def format_table(comparison: Comparison) -> str:
    return "\n".join(f"{label:<13}{text}".rstrip() for label, text in _rows(comparison))


def _rows(comparison: Comparison) -> Iterator[tuple[str, str]]:
    job, runs = comparison.job, comparison.runs
    yield "", _columns(_HEADINGS[name] for name in runs)
    for label, index, step in (("First loss", 0, 1), ("Last loss", -1, job.steps)):
        losses = [own[index] if (own := run.step_losses) else None for run in runs.values()]
        if None not in losses:
            yield label, _columns((f"{loss:.6f}" for loss in losses), f"step {step}; mean of micro-batches and ranks")
    yield "Peak memory", _memory(job, runs)
    yield from _step_time(job, runs)
    yield from _verdicts(comparison)
    yield from _labelled("Fix", _fix_lines(comparison))
    if "budget" in runs:
        own_lines = [line for line in runs["budget"].fixes if line not in runs["fixes"].fixes and "budget" in line]
        yield from _labelled("Budget", [f"--memory-budget {comparison.budget}", *own_lines])
    if not job.machine.cards:
        yield "Overlap", "not measured: a CPU has no streams to overlap"


def _verdicts(comparison: Comparison) -> Iterator[tuple[str, str]]:
    prefixes = {"fixes": "", "budget": "with the budget: "}
    losses = [prefixes[name] + own.losses.text for name, own in comparison.verdicts.items()]
    if skipped := comparison.runs["stock"].skipped_steps:
        steps = comparison.job.steps
        losses.append(
            f"fp16 overflow skipped {skipped} of the {steps} updates, and the losses say nothing about those"
        )
    yield from _labelled("Losses", losses)
    yield from _labelled("Weights", [prefixes[name] + own.weights.text for name, own in comparison.verdicts.items()])


def _fix_lines(comparison: Comparison) -> list[str]:
    lines = comparison.runs["fixes"].fixes
    if comparison.has_the_fix:
        return lines or ["on, though the command's output doesn't show what it logged"]
    return [_why_no_fix(comparison.job), *lines]


def _memory(job: AnyJob, runs: Mapping[str, Run]) -> str:
    peaks = {name: run.peak_bytes for name, run in runs.items()}
    if not all(peaks.values()):
        return "not measured: this system can't reset a process's peak resident memory"
    what = "active GPU memory" if job.machine.cards else "resident memory, libraries included"
    return _columns((f"{peak / 1e6:,.0f} MB" for peak in peaks.values()), f"{_changes(peaks)}  per rank; {what}")


def why_no_step_time(job: AnyJob) -> str | None:
    if job.shares_cards:
        return "ranks that share a card take turns on it"
    return f"the first {job.warm_up} steps aren't timed" if job.steps <= job.warm_up else None


def _step_time(job: AnyJob, runs: Mapping[str, Run]) -> Iterator[tuple[str, str]]:
    if reason := why_no_step_time(job):
        yield "Step time", f"not measured: {reason}"
        return
    times = {name: [1e3 * seconds for seconds in run.step_times] for name, run in runs.items()}
    medians = {name: statistics.median(own) for name, own in times.items()}
    digits = 1 if min(medians.values()) < 10 else 0
    what = f"median of the last {job.steps - job.warm_up}" + ("" if job.machine.cards else "; no guide to a GPU's")
    yield "Step time", _columns((f"{ms:,.{digits}f} ms" for ms in medians.values()), f"{_changes(medians)}  {what}")
    on_stock = times["stock"] + times.get("stock_again", [])
    doubtful = [
        name for name in ("fixes", "budget") if name in runs and min(on_stock) <= medians[name] <= max(on_stock)
    ]
    which = f" {' and '.join(map(_HEADINGS.__getitem__, doubtful))}" * ("budget" in runs)
    doubt = f"the change{which} is within stock's own spread" * bool(doubtful)
    yield "  spread", _columns((f"{min(own):,.{digits}f}-{max(own):,.{digits}f} ms" for own in times.values()), doubt)


def _why_no_fix(job: AnyJob) -> str:
    if job.stage:
        return f"OFF: ZeRO-{job.stage} ran without its fix, so this doesn't test it. See `ds_overlay status --config`"
    return "OFF: the config sets no ZeRO stage from 1 to 3, so this tests no fix to ZeRO"


def _labelled(label: str, lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    return (("" if index else label, line) for index, line in enumerate(lines))


def _columns(cells: Iterable[str], remark: str = "") -> str:
    return f"{' '.join(f'{cell:>14}' for cell in cells)}  {remark}"


def _changes(figures: Mapping[str, float]) -> str:
    """From stock's figure."""
    percent = {name: round(100 * (figure / figures["stock"] - 1)) for name, figure in figures.items()}
    return f"{percent['fixes']:+4d}%" + (f", and {percent['budget']:+d}% with budget" if "budget" in percent else "")
