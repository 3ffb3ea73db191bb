"""Runs each system in a process of its own, one at a time. A host's speed drifts, so systems may take turns."""

import dataclasses
import multiprocessing
import statistics
from collections import deque
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.context import ForkProcess, SpawnProcess

import torch

from .measure import Row, Series, measure


def take_turns(together: list[Series], failures: list[str]) -> Iterator[Row]:
    """Each process measures one row, and then waits while the others do. Adds to ``failures`` what didn't finish."""
    running = deque(_rows_of(series, failures) for series in together)
    while running:
        if (row := next(running[0], None)) is None:
            running.popleft()
        else:
            running.rotate(-1)
            yield row


def medians_of(turns: list[Row]) -> list[Row]:
    """One row for all the turns of a job, a system, a link and a budget, with the memory of the last."""
    alike: dict[tuple[object, ...], list[Row]] = {}
    for row in turns:
        alike.setdefault((row["job"], row["system"], row["link"], row["budget"]), []).append(row)
    return [
        rows[-1]
        | {
            "ms": statistics.median(row["ms"] for row in rows),
            "fastest": min(row["fastest"] for row in rows),
            "slowest": max(row["slowest"] for row in rows),
        }
        for rows in alike.values()
    ]


def _rows_of(series: Series, failures: list[str]) -> Iterator[Row]:
    """If a process fails or ends early, another takes over from the next family of jobs."""
    new_process = SpawnProcess if torch.cuda.is_initialized() else ForkProcess  # as importing an older DeepSpeed does
    here, there = multiprocessing.Pipe()
    process = new_process(target=_measure_when_told, args=(series, there))
    process.start()
    there.close()
    begun = 0
    try:
        while True:
            if (row := here.recv()) is None:
                begun += 1
            else:
                yield row
            here.send("go on")
    except EOFError:
        process.join()
    if process.exitcode != 0:
        failures.append(f"{series.system} in {' or '.join(series.families[begun - 1]) if begun else 'starting'}")
    if begun and (rest := series.families[begun:]):
        yield from _rows_of(dataclasses.replace(series, families=rest), failures)


def _measure_when_told(series: Series, parent: Connection) -> None:
    def report(row: Row | None) -> None:
        parent.send(row)
        parent.recv()

    measure(series, report)
