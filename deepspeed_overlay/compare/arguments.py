"""The command line of ``ds_overlay compare``."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..observe import WARM_UP_STEPS
from . import CompareError
from .job import STEPS, TIMED_STEPS, WARM_UP_STEPS_OF_A_BUDGET

SUMMARY = "train on stock DeepSpeed and with the fixes, and compare step time, memory, losses and weights"

_COMMAND_STEPS = 10
_PATIENCE_SECONDS = 1800


class _Parser(argparse.ArgumentParser):
    """A parser that raises for bad arguments, so that the command can word the error."""

    def error(self, message: str) -> NoReturn:
        raise CompareError(message)


def parse(argv: Sequence[str], prog: str) -> argparse.Namespace:
    """``command`` is None for the built-in job."""
    shared = "[--steps N] [--memory-budget SIZE] [--timeout SECONDS] [--json]"
    parser = _Parser(
        prog=prog,
        usage=f"{prog} [options]\n       {prog} {shared} -- COMMAND...",
        description=f"{SUMMARY}: a causal language model, or the launch command after --",
        epilog="Exits with 0 if the losses and the weights agree, 1 if they don't, 2 on an error, 3 if it can't be "
        "told, and 4 if they agree but the fix for the job's stage was off.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--steps", metavar="N", type=count, help=f"optimizer steps (default: {STEPS}; a command's, {_COMMAND_STEPS})")
    add("--memory-budget", metavar="SIZE", help="also run with this memory_budget, such as 70GB or 85%%")
    add("--json", action="store_true", help="print JSON in place of the table")
    wait = f"for a command's engine to start, and for each of its steps (default: {_PATIENCE_SECONDS})"
    add("--timeout", metavar="SECONDS", type=count, help=wait)
    add = parser.add_argument_group("the built-in job").add_argument
    built_in = [
        add("--model", metavar="NAME_OR_FOLDER", help="a transformers model (default: a small Llama)"),
        add("--config", metavar="FILE", type=Path, help="as for `ds_overlay status` (default: ZeRO-3)"),
        add("--ranks", metavar="N", type=count, help="processes (default: one for each GPU, or 2 if ZeRO needs them)"),
        add("--sequence-length", metavar="N", type=count, help="tokens (default: 128)"),
        add("--batch-size", metavar="N", type=count, help="sequences in a micro-batch (default: the config's)"),
        add("--accumulation", metavar="N", type=count, help="micro-batches in a step (default: the config's, to 4)"),
        add("--checkpointing", action="store_true", default=None, help="recompute the activations in backward"),
        add("--lora", metavar="RANK", type=count, nargs="?", const=8, help="train only adapters (default rank: 8)"),
    ]
    end = argv.index("--") if "--" in argv else len(argv)
    args, unknown = parser.parse_known_args(argv[:end])
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. A launch command goes after --")
    args.command = list(argv[end + 1 :]) if end < len(argv) else None
    if args.command is None:
        if args.timeout is not None:
            parser.error("--timeout is for a launch command, which goes after --")
    elif not args.command:
        parser.error("no command follows --")
    elif given := [option.option_strings[0] for option in built_in if getattr(args, option.dest) is not None]:
        parser.error(f"{given[0]} is for the built-in job. A command brings its own settings")
    args.warm_up = WARM_UP_STEPS if args.memory_budget is None else WARM_UP_STEPS_OF_A_BUDGET
    args.steps = args.steps or (_COMMAND_STEPS if args.command else args.warm_up + TIMED_STEPS)
    if args.memory_budget is not None and args.steps <= args.warm_up:
        parser.error(f"--memory-budget needs --steps {args.warm_up + 1} or more, since a budget takes time to settle")
    args.timeout = args.timeout or _PATIENCE_SECONDS
    return args


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, got {text!r}")
    return int(text)
