"""Speed and memory of stock DeepSpeed and of the fixes on one GPU, alone or as rank 0 among emulated peers."""

import argparse
import dataclasses
import gc
import importlib
import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # leaves CUDA untouched here, so that each case can be forked

import torch

from .jobs import JOBS, LINKS, SHAPES, Job
from .links import MACHINES, Link
from .measure import Family, Row, Series
from .rivals import RIVALS, can_run
from .turns import medians_of, take_turns

GIGABYTE_COLUMNS = ("resident", "above", "peak", "first", "reserved", "host", "sent")
HEADER = (
    f"{'job':<13}{'link':<7}{'system':<11}{'ms':>7}{'range':>12}"
    + "".join(f"{column:>9}" for column in GIGABYTE_COLUMNS)
    + f"{'collectives':>13}{'budget':>8}"
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["O", "O-auto", "M1"])
    parser.add_argument(
        "--systems", nargs="+", choices=["stock", "overlay", "patches", *RIVALS], default=["stock", "overlay"]
    )
    parser.add_argument("--links", nargs="+", choices=LINKS, help="a flat link or a machine (default: each job's own)")
    parser.add_argument(
        "--hop", type=float, default=10, metavar="US", help="a machine's latency for each rank of a ring"
    )
    parser.add_argument("--steps", type=int, help="steps to take the median of (default: 3 for W and L, else 5)")
    parser.add_argument("--warm-up", type=int, default=0, metavar="STEPS", help="of an engine, if more than it needs")
    parser.add_argument(
        "--turns", type=int, default=1, help="if above 1, the systems of a job share the GPU and take that many turns"
    )
    parser.add_argument("--ranks", type=int, choices=[8, 16, 32, 64, 512], help="default: the machine's, or 8")
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--zero", type=json.loads, default={}, metavar="JSON", help="more of zero_optimization")
    parser.add_argument("--zero-overlay", type=json.loads, default={}, metavar="JSON", help="the zero_overlay block")
    parser.add_argument("--budgets", nargs="+", type=float, default=[], metavar="GB", help="also each memory_budget")
    parser.add_argument("--patched-tree", type=Path, help="for the system patches: made by `patches checkout`")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--record", type=Path, metavar="FOLDER", help="also save a trace and a snapshot of each row")
    args = parser.parse_args()
    if args.turns < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--steps and --turns must be at least 1")
    sizes = {MACHINES[link].ranks for link in args.links or () if link in MACHINES} | {args.ranks} - {None}
    if len(sizes) > 1:
        parser.error(f"one run has one number of ranks, and these machines or --ranks have {sorted(sizes)}")
    args.ranks = max(sizes, default=8)
    if not isinstance(args.zero, dict):
        parser.error("--zero must be a JSON object")
    if "patches" in args.systems and not (args.patched_tree and (args.patched_tree / "deepspeed").is_dir()):
        parser.error("the system patches needs --patched-tree, a folder that holds deepspeed/")
    if args.shape != "tiny" and not torch.cuda.is_available():
        parser.error("this needs a GPU with 60 GB; --shape tiny runs anywhere, and measures nothing of use")
    if args.record:
        if not torch.cuda.is_available():
            parser.error("--record needs a GPU")
        args.record.mkdir(parents=True, exist_ok=True)
    return args


def format_row(row: Row) -> str:
    spread = f"{row['fastest']:.0f}-{row['slowest']:.0f}"
    gigabytes = "".join(f"{row[column]:9.2f}" for column in GIGABYTE_COLUMNS)
    names = f"{row['job']:<13}{row['link']:<7}{row['system']:<11}"
    return f"{names}{row['ms']:7.0f}{spread:>12}{gigabytes}{row['collectives']:13.0f}{row['budget'] or '':>8}"


def jobs_of(system: str, args: argparse.Namespace) -> dict[str, Job]:
    """A rival has no ZeRO settings, so of the jobs that differ in nothing else it runs the first."""
    if system not in RIVALS:
        return {name: dataclasses.replace(JOBS[name], zero=JOBS[name].zero | args.zero) for name in args.jobs}
    jobs: dict[str, Job] = {}
    for name in args.jobs:
        job = JOBS[name]
        if can_run(system, name, job) and all(dataclasses.replace(j, zero=job.zero) != job for j in jobs.values()):
            jobs[name] = job
    return jobs


def families_of(jobs: dict[str, Job]) -> list[Family]:
    """Accumulation rises within each, so that no job is charged for buffers that only a longer step needs."""
    families: dict[str, Family] = {}
    for name, job in jobs.items():
        families.setdefault(repr(dataclasses.replace(job, accumulation=1)), {})[name] = job
    return [dict(sorted(family.items(), key=lambda item: item[1].accumulation)) for family in families.values()]


def _kind_of(job: Job) -> tuple[bool, bool]:
    return job.zero["stage"] == 3, job.is_real


def plan(args: argparse.Namespace) -> Iterator[list[Series]]:
    """Yields the processes that run together.

    The fixes time a machine as they start, and a budget times any link. So each of those has processes of its own.
    """
    timed = {
        name: dataclasses.replace(MACHINES[name], hop_ms=args.hop / 1000) if name in MACHINES else LINKS[name]
        for name in args.links or ()
        if name in MACHINES or args.budgets
    }
    others = [name for name in args.links or () if name not in timed]
    if others or not args.links:
        yield from _plan_on(args, others or None, None)
    for name, link in timed.items():
        yield from _plan_on(args, [name], link)


def _plan_on(args: argparse.Namespace, links: list[str] | None, machine: Link | None) -> Iterator[list[Series]]:
    """ZeRO-3 jobs use expandable segments, and so run apart, as job S does."""
    shared = (links, args.shape, args.ranks, args.steps, args.zero_overlay, args.patched_tree, args.record)
    for stage3, real in itertools.product((False, True), repeat=2):
        jobs = {
            system: {name: job for name, job in jobs_of(system, args).items() if _kind_of(job) == (stage3, real)}
            for system in args.systems
        }
        every = [
            Series(families_of(jobs[s]), stage3, real, s, *shared, args.budgets, args.turns, args.warm_up, machine)
            for s in jobs
            if jobs[s]
        ]
        if args.turns == 1:
            yield from ([series] for series in every)
            continue
        by_first_job: dict[str, list[Series]] = {}
        for series in every:
            for family in series.families:
                by_first_job.setdefault(next(iter(family)), []).append(dataclasses.replace(series, families=[family]))
        yield from by_first_job.values()


def main() -> None:
    args = parse_arguments()
    if "patches" not in args.systems:  # then every case can share one import, with the fixes not yet in force
        os.environ["DS_OVERLAY"] = "0"
        importlib.import_module("deepspeed")
    gc.freeze()  # DeepSpeed collects many times as it starts
    turns: list[Row] = []
    failures: list[str] = []
    print(HEADER, file=sys.stderr, flush=True)
    for together in plan(args):
        for row in take_turns(together, failures):
            turns.append(row)
            print(format_row(row), file=sys.stderr, flush=True)
            if args.json:
                args.json.write_text(json.dumps(medians_of(turns), indent=1))
    rows = medians_of(turns)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"\n{device}, torch {torch.__version__}, rank 0 of {args.ranks} with emulated peers (job S has none)")
    print("Median ms: of a whole step in W, L, E and S, else of a micro-batch. GB sent and collectives: of a step.")
    rows.sort(key=lambda row: (args.jobs.index(row["job"]), list(LINKS).index(row["link"])))
    print(HEADER, *map(format_row, rows), sep="\n")
    if failures:
        sys.exit(f"Rows are missing, because these failed: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
