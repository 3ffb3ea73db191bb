import argparse
import sys
from pathlib import Path

from .check import check
from .each import run_tests_of_each
from .generate import sync
from .tree import SeriesError, checkout, export


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.dev.patches", description="Maintains the patch series.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("checkout", help="make a git tree of DeepSpeed with one commit per patch")
    command.add_argument("tree", type=Path)
    command.add_argument("--installed", action="store_true", help="start from the installed package: needs no network")
    command.set_defaults(run=lambda args: checkout(args.tree.resolve(), args.installed))
    command = commands.add_parser("export", help="rewrite patches/ from the commits of such a tree")
    command.add_argument("tree", type=Path)
    command.set_defaults(run=lambda args: export(args.tree.resolve()))
    command = commands.add_parser("sync", help="copy the fixes and their tests into the patches")
    command.set_defaults(run=lambda _: sync())
    command = commands.add_parser("check", help="fail unless the series applies, is current and keeps the rules")
    command.set_defaults(run=lambda _: check())
    command = commands.add_parser("test", help="run each patch's tests without the patches after it")
    command.add_argument("--first", type=int, help="the patch to begin with (default: the config block)")
    command.set_defaults(run=lambda args: run_tests_of_each(args.first))
    args = parser.parse_args()
    try:
        args.run(args)
    except SeriesError as error:
        sys.exit(f"patches: {error}")


if __name__ == "__main__":
    main()
