"""The command line of compare.sh."""

import argparse
import functools
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import CompareError, launch
from .config import DEFAULT_CONFIG, fit_config
from .config_file import read_config
from .job import Job
from .losses import compare_losses
from .model import find_model
from .table import describe, format_table

_MAX_SHARING_RANKS = 8  # each holds its own PyTorch and, at first, the whole model


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CompareError(message)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _compare(_prepare(_parse(argv)))
    except CompareError as error:
        print(f"compare.sh: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("compare.sh: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="compare.sh",
        description="Train a causal language model on stock DeepSpeed and with the fixes, and compare the two.",
        epilog="Exits with 0 if the losses agree, 1 if they don't, and 2 if the comparison couldn't be made.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", metavar="NAME_OR_FOLDER", help="a transformers model (default: a small Llama)")
    parser.add_argument("--config", metavar="FILE", type=Path, help="DeepSpeed JSON or Hjson (default: ZeRO-3)")
    parser.add_argument("--ranks", metavar="N", type=int, default=2, help="processes to train on (default: 2)")
    args = parser.parse_args(argv)
    if args.ranks < 2:
        parser.error(f"--ranks must be at least 2, for ZeRO to have something to partition; got {args.ranks}")
    return args


def _prepare(args: argparse.Namespace) -> Job:
    os.environ.pop("DS_OVERLAY", None)  # each run sets its own, and 0 here would skip the check of zero_overlay
    original = DEFAULT_CONFIG if args.config is None else read_config(args.config)

    from .device import find_machine  # imports torch, which --help and the errors above needn't wait for

    machine = find_machine()
    if args.ranks > (most := max(machine.cards, _MAX_SHARING_RANKS)):
        raise CompareError(f"--ranks can be at most {most} on this machine; got {args.ranks}")
    model = find_model(args.model)
    config, notes = fit_config(original, model.hidden_size, machine, args.ranks)
    job = Job(model, machine, config, args.ranks)
    print(describe(job), *(f"Note:  {note}" for note in notes), sep="\n", end="\n\n", flush=True)
    return job


def _compare(job: Job) -> int:
    logs = Path(tempfile.mkdtemp(prefix="compare-"))  # kept unless all goes well
    stock, fixed = (
        launch.run(job, fixes, logs / name, functools.partial(_show, name))
        for name, fixes in (("stock", False), ("fixes", True))
    )
    verdict = compare_losses(job, stock, fixed)
    print(file=sys.stderr)
    print(format_table(job, stock, fixed, verdict))
    if not verdict.agree:
        print(f"\nThe ranks' logs are in {logs}")
        return 1
    shutil.rmtree(logs)
    return 0


def _show(run: str, progress: str) -> None:
    print(f"[{run}] {progress}", file=sys.stderr, flush=True)
