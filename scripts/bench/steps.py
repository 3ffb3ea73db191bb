"""Speed and memory of stock DeepSpeed and of the fixes on one GPU, as rank 0 of 8 with emulated peers."""

import argparse
import contextlib
import dataclasses
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # leaves CUDA untouched here, so that each case can be forked

import torch

from .jobs import JOBS, LINKS, SHAPES
from .measure import Row, Series, measure
from .systems import PEERS

PEER_JOBS = {"fsdp2": ("M1", "M3", "M4"), "ddp": ("O",)}
GIGABYTE_COLUMNS = ("resident", "above", "peak", "first", "reserved")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["O", "O-auto", "M1"])
    parser.add_argument(
        "--systems", nargs="+", choices=["stock", "overlay", "patches", *PEERS], default=["stock", "overlay"]
    )
    parser.add_argument("--links", nargs="+", choices=LINKS, help="GB/s, free, late or slow (default: each job's own)")
    parser.add_argument("--steps", type=int, default=5, help="optimizer steps to take the median of")
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--zero-overlay", type=json.loads, default={}, metavar="JSON", help="the zero_overlay block")
    parser.add_argument("--patched-tree", type=Path, help="for the system patches: made by `patches.py checkout`")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--record", type=Path, metavar="FOLDER", help="also save a trace and a snapshot of each row")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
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
    gigabytes = "".join(f"{row[column]:10.2f}" for column in GIGABYTE_COLUMNS)
    return f"{row['job']:<13}{row['link']:<6}{row['system']:<9}{row['ms']:7.0f}{spread:>11}{gigabytes}"


def plan(args: argparse.Namespace) -> Iterator[Series]:
    for _, group in itertools.groupby(args.jobs, lambda job: JOBS[job].zero["stage"] == 3):
        family = list(group)
        for system in args.systems:
            if jobs := [job for job in family if job in PEER_JOBS.get(system, JOBS)]:
                yield Series(
                    jobs, system, args.links, args.shape, args.steps, args.zero_overlay, args.patched_tree, args.record
                )


def main() -> None:
    args = parse_arguments()
    if "patches" not in args.systems:  # then every case can share one import, with the fixes not yet in force
        os.environ["DS_OVERLAY"] = "0"
        importlib.import_module("deepspeed")
    gc.freeze()  # DeepSpeed collects many times as it starts
    rows: list[Row] = []
    failed = False
    todo = list(plan(args))
    while todo:
        series = todo.pop(0)
        receiver, sender = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=measure, args=(series, sender.send))
        process.start()
        sender.close()
        with contextlib.suppress(EOFError):
            while True:
                rows.append(receiver.recv())
                print(format_row(rows[-1]), file=sys.stderr, flush=True)
                if args.json:
                    args.json.write_text(json.dumps(rows, indent=1))
        process.join()
        failed |= process.exitcode != 0
        done = {row["job"] for row in rows if row["system"] == series.system}
        if process.exitcode == 0 and (rest := [job for job in series.jobs if job not in done]):
            todo.insert(0, dataclasses.replace(series, jobs=rest))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"\n{device}, torch {torch.__version__}, rank 0 of 8 with emulated peers, median of {args.steps} steps")
    print(f"{'job':<13}{'link':<6}{'system':<9}{'ms':>7}{'range':>11}" + "".join(f"{c:>10}" for c in GIGABYTE_COLUMNS))
    print("\n".join(map(format_row, sorted(rows, key=lambda row: (args.jobs.index(row["job"]), row["link"])))))
    if failed:
        sys.exit("benchmark.py: some jobs failed, and their rows are missing")


if __name__ == "__main__":
    main()
