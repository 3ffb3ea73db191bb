"""Runs ``ds_overlay compare``."""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..fixes.common.config import read_overlay_config
from ..fixes.common.settings import BLOCK, BUDGET_VARIABLE, required, switched_off
from ..observe import RECORD_VARIABLE
from . import CompareError, arguments, command, launch
from .comparison import AGREE, ERROR, Comparison
from .config import DEFAULT_CONFIG, fit_config, offloads_optimizer
from .config_file import read_config
from .job import CommandJob, Job, Run
from .model import find_model
from .summary import summarize
from .table import describe, format_table

_MAX_SHARING_RANKS = 8  # each holds its own PyTorch and, at first, the whole model

_Runner = Callable[[bool, Path, Callable[[str], None], str | None], tuple[Job | CommandJob, Run]]


def main(argv: Sequence[str] | None = None, prog: str = "compare.sh") -> int:
    try:
        args = arguments.parse(sys.argv[1:] if argv is None else argv, prog)
        with _interruptible():
            return _compare(args)
    except CompareError as error:
        print(f"{prog}: {error}", file=sys.stderr)
        return ERROR
    except KeyboardInterrupt:
        print(f"{prog}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """A scheduler's or a closed terminal's signal ends the runs as Ctrl-C does. nohup stays in force."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _compare(args: argparse.Namespace) -> int:
    notes = []
    try:
        switched_off()
    except ValueError as error:
        raise CompareError(str(error)) from error
    if not required():
        os.environ.pop("DS_OVERLAY", None)  # each run sets its own, and 0 here would skip the check of zero_overlay
    if os.environ.pop(RECORD_VARIABLE, None):
        notes.append(f"{RECORD_VARIABLE} is left out, since recording would be timed")
    if (budget := args.memory_budget) is not None:
        _check_budget(budget)
        if inherited := os.environ.get(BUDGET_VARIABLE, "").strip():
            notes.append(f'the column "with fixes" has a budget too, from {BUDGET_VARIABLE}={inherited}')
    runner: _Runner
    if args.command:
        runner = functools.partial(command.run, args.command, args.steps, args.warm_up, args.timeout)
    else:
        own = _prepare(args, notes)
        _check_no_other_budget(own, budget)
        _introduce(own, notes, args.json)
        runner = lambda *how: (own, launch.run(own, *how))  # noqa: E731
    logs = Path(tempfile.mkdtemp(prefix="compare-"))  # kept unless all goes well
    comparison = _run_all(runner, budget, logs)
    print(file=sys.stderr)
    if args.json:
        print(json.dumps(summarize(comparison, notes), indent=1))
    else:
        if args.command:
            _introduce(comparison.job, notes, args.json)
        print(format_table(comparison))
    if comparison.exit_code == AGREE:
        shutil.rmtree(logs)
    else:
        print(f"\nThe logs are in {logs}", file=sys.stderr if args.json else sys.stdout)
    return comparison.exit_code


def _run_all(runner: _Runner, budget: str | None, logs: Path) -> Comparison:
    runs: dict[str, Run] = {}

    def run(name: str, fixes: bool, own_budget: str | None = None) -> Job | CommandJob:
        job, runs[name] = runner(fixes, logs / name, functools.partial(_show, name), own_budget)
        return job

    _check_no_other_budget(run("stock", False), budget)  # a command's config is known only from a run
    job = run("fixes", True)
    if budget is not None:
        run("budget", True, budget)
    if isinstance(job, Job) and (comparison := Comparison(job, runs, budget)).agree:
        return comparison  # the built-in job is made to repeat itself
    run("stock_again", False)
    return Comparison(job, runs, budget)


def _check_budget(budget: str) -> None:
    try:
        setting = read_overlay_config({BLOCK: {"memory_budget": budget}}).memory_budget
    except ValueError as error:
        raise CompareError(str(error).replace(f"{BLOCK}.memory_budget", "--memory-budget", 1)) from error
    if setting is None:
        raise CompareError(f'--memory-budget must be a size such as "70GB" or a share such as "90%", got {budget!r}')


def _check_no_other_budget(job: Job | CommandJob, budget: str | None) -> None:
    block = job.config.get(BLOCK)
    if budget is not None and isinstance(block, dict) and "memory_budget" in block:
        raise CompareError(
            f"the job's config sets {BLOCK}.memory_budget, which would take precedence over --memory-budget. "
            "Leave one of them out."
        )


def _prepare(args: argparse.Namespace, notes: list[str]) -> Job:
    original = DEFAULT_CONFIG if args.config is None else read_config(args.config)

    from .device import find_machine  # imports torch, which --help and the errors above needn't wait for

    machine = find_machine()
    fewest = 1 if offloads_optimizer(original) else 2
    if (ranks := args.ranks or max(machine.cards or 2, fewest)) < fewest:
        raise CompareError("--ranks must be at least 2 without offload, for ZeRO to have something to partition")
    if ranks > (most := max(machine.cards, _MAX_SHARING_RANKS)):
        raise CompareError(f"--ranks can be at most {most} on this machine; got {ranks}")
    model = find_model(args.model, args.sequence_length, needs_peft=args.lora is not None)
    model = dataclasses.replace(model, checkpointing=bool(args.checkpointing), lora_rank=args.lora)
    config, changes = fit_config(
        original, model.hidden_size, machine, ranks, args.batch_size, args.accumulation, args.steps
    )
    notes += changes
    return Job(model, machine, config, ranks, args.steps, args.warm_up)


def _introduce(job: Job | CommandJob, notes: Sequence[str], as_json: bool) -> None:
    lines = "\n".join([describe(job), *(f"Note:  {note}" for note in notes)])
    print(lines, end="\n\n", file=sys.stderr if as_json else sys.stdout, flush=True)


def _show(run: str, progress: str) -> None:
    print(f"[{run}] {progress}", file=sys.stderr, flush=True)
