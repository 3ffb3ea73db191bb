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

from ..fixes.common.settings import required, switched_off
from ..observe import RECORD_VARIABLE
from . import CompareError, arguments, command, launch
from .config import DEFAULT_CONFIG, fit_config
from .config_file import read_config
from .job import CommandJob, Job, Run
from .losses import compare_losses
from .model import find_model
from .summary import summarize
from .table import describe, format_table

_MAX_SHARING_RANKS = 8  # each holds its own PyTorch and, at first, the whole model
_EXIT_CODES = {True: 0, False: 1, None: 3}  # by whether the losses agree

_Runner = Callable[[bool, Path, Callable[[str], None]], tuple[Job | CommandJob, Run]]


def main(argv: Sequence[str] | None = None, prog: str = "compare.sh") -> int:
    try:
        args = arguments.parse(sys.argv[1:] if argv is None else argv, prog)
        with _interruptible():
            return _compare(args)
    except CompareError as error:
        print(f"{prog}: {error}", file=sys.stderr)
        return 2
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
    runner: _Runner
    if args.command:
        runner = functools.partial(command.run, args.command, args.steps, args.timeout)
    else:
        own = _prepare(args, notes)
        _introduce(own, notes, args.json)
        runner = lambda *how: (own, launch.run(own, *how))  # noqa: E731
    logs = Path(tempfile.mkdtemp(prefix="compare-"))  # kept unless all goes well
    runs = {}
    for name in ("stock", "fixes", "stock_again"):
        job, runs[name] = runner(name == "fixes", logs / name, functools.partial(_show, name))
        if name == "fixes" and not args.command and compare_losses(job, runs["stock"], runs["fixes"]).agree:
            break  # the built-in job is made to repeat itself
    stock, fixed, *again = runs.values()
    verdict = compare_losses(job, stock, fixed, *again)
    print(file=sys.stderr)
    if args.json:
        print(json.dumps(summarize(job, runs, verdict, notes), indent=1))
    else:
        if args.command:
            _introduce(job, notes, args.json)
        print(format_table(job, stock, fixed, verdict, *again))
    if verdict.agree:
        shutil.rmtree(logs)
    else:
        print(f"\nThe logs are in {logs}", file=sys.stderr if args.json else sys.stdout)
    return _EXIT_CODES[verdict.agree]


def _prepare(args: argparse.Namespace, notes: list[str]) -> Job:
    original = DEFAULT_CONFIG if args.config is None else read_config(args.config)

    from .device import find_machine  # imports torch, which --help and the errors above needn't wait for

    machine = find_machine()
    ranks = args.ranks or max(machine.cards, 2)
    if ranks > (most := max(machine.cards, _MAX_SHARING_RANKS)):
        raise CompareError(f"--ranks can be at most {most} on this machine; got {ranks}")
    model = find_model(args.model, args.sequence_length, needs_peft=args.lora is not None)
    model = dataclasses.replace(model, checkpointing=bool(args.checkpointing), lora_rank=args.lora)
    config, changes = fit_config(
        original, model.hidden_size, machine, ranks, args.batch_size, args.accumulation, args.steps
    )
    notes += changes
    return Job(model, machine, config, ranks, args.steps)


def _introduce(job: Job | CommandJob, notes: Sequence[str], as_json: bool) -> None:
    lines = "\n".join([describe(job), *(f"Note:  {note}" for note in notes)])
    print(lines, end="\n\n", file=sys.stderr if as_json else sys.stdout, flush=True)


def _show(run: str, progress: str) -> None:
    print(f"[{run}] {progress}", file=sys.stderr, flush=True)
