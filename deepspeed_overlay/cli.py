"""The ``ds_overlay`` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .compare import arguments
from .report.errors import ReportError
from .status.command import status


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if list(argv[:1]) == ["compare"]:  # argparse would take the -- out of its arguments
        from .compare import cli

        return cli.main(argv[1:], "ds_overlay compare")
    parser = argparse.ArgumentParser(prog="ds_overlay", description="Event-ordered fixes for DeepSpeed's ZeRO.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "show versions, route and fixes; exit 0 only if the fixes are in force"
    command = commands.add_parser("status", help=summary, description=summary)
    kinds = "DeepSpeed's, accelerate's, LLaMA-Factory's or Axolotl's"
    command.add_argument("--config", type=Path, metavar="FILE", help=f"{kinds}: say what it gets")
    ranks = "the job's processes on all nodes, with --config (default: accelerate's num_processes, or several)"
    command.add_argument("--ranks", type=arguments.count, metavar="N", help=ranks)
    command.set_defaults(run=lambda args: status(args.config, args.ranks))
    commands.add_parser("compare", help=arguments.SUMMARY)
    summary = "show what ZeRO costs, from profiler traces or memory snapshots"
    command = commands.add_parser("report", help=summary, description=summary)
    command.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a trace, a snapshot, or a folder of them"
    )
    command.add_argument("--baseline", nargs="+", type=Path, default=[], metavar="PATH", help="a run to compare with")
    command.add_argument("--plot", type=Path, metavar="FILE.png", help="also draw the timeline, or memory over time")
    command.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    command.add_argument("--memory-budget", metavar="SIZE", help="for ZeRO-3's forecast, such as 70GB (default: 85%%)")
    command.set_defaults(run=_report)
    args = parser.parse_args(argv)
    return int(args.run(args))


def _report(args: argparse.Namespace) -> int:
    try:
        from .report.command import report

        report(args.paths, args.baseline, args.plot, args.json, args.memory_budget)
    except ModuleNotFoundError as error:
        problem = f"{error.name} is missing. Install the report's libraries: pip install '.[report]' in the checkout."
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except ReportError as error:
        problem = str(error)
    else:
        return 0
    print(f"ds_overlay report: {problem}", file=sys.stderr)
    return 1
