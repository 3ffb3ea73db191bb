"""The rank check's load on a TCPStore on 127.0.0.1. Each rank is played by a thread with a connection of its own."""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import resource
import socket
import statistics
import sys
import threading
import time
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

if __name__ == "__main__":  # or at each connection torch asks DNS for the name of 127.0.0.1, and warns if it gets none
    os.environ.update(RES_OPTIONS="attempts:0", TORCH_CPP_LOG_LEVEL="ERROR")

import torch

MODULE = "deepspeed_overlay.fixes.common.rank_check"
TIMEOUT = timedelta(seconds=120)
CASES = ("agree", "differ", "absent")


class CountingStore:
    """Counts the calls to a store, the keys that they name, and the bytes of keys and values both ways."""

    def __init__(self, store: Any) -> None:
        self.store, self.timeout, self.load = store, store.timeout, Counter[str]()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(keys: str | list[str], *values: Any) -> Any:
            answer = getattr(self.store, name)(keys, *values)
            self.load.update(calls=1, keys=1 if isinstance(keys, str) else len(keys))
            self.load.update(bytes=sum(map(_size, (keys, *values, answer))))
            return answer

        return call


def _size(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(len, value))
    return len(value) if isinstance(value, str | bytes) else 8 * (value is not None)


class World(list[int]):
    """Stands for one process's default group."""

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]


def play(stores: Sequence[Any], act: Callable[[int], Any]) -> list[Any]:
    """Runs ``act(rank)`` on a new rank for each store, all at once. Returns the results, or the errors as text."""
    here, everyone = threading.local(), list(range(len(stores)))

    def run(rank: int) -> Any:
        here.rank, here.WORLD = rank, World(everyone)
        try:
            return act(rank)
        except RuntimeError as error:
            return str(error)

    with (
        mock.patch.multiple(
            torch.distributed,
            is_initialized=lambda: True,
            get_backend_config=lambda: "cpu:gloo",
            get_rank=lambda: here.rank,
            get_world_size=lambda: len(stores),
            get_process_group_ranks=list,
            group=here,
        ),
        mock.patch.object(torch.distributed.distributed_c10d, "_get_default_store", lambda: stores[here.rank]),
        ThreadPoolExecutor(len(stores)) as pool,
    ):
        return list(pool.map(run, everyone))


def check(agreement: Any, bucket_size: int | None, group: Sequence[int] | None = None) -> None:
    """The end of an engine's start. Without a bucket size, its collectives are stock's."""
    engine = types.SimpleNamespace(zero_optimization=lambda: True, seq_data_parallel_group=group)
    if bucket_size is not None:
        agreement.state_terms(engine, "reduce_ring", bucket_size=bucket_size)
    agreement.check_ranks_agree(engine)


def serve(pipe: Any) -> None:
    listener = socket.create_server(("127.0.0.1", 0))  # by itself the store would listen on every interface
    (host, port), descriptor = listener.getsockname(), listener.detach()
    store = torch.distributed.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor)
    pipe.send(store.port)
    while pipe.recv():
        pipe.send(time.process_time())


@contextlib.contextmanager
def server() -> Iterator[tuple[int, Callable[[], float]]]:
    """A store in a process of its own: its port, and a function that reads the CPU seconds that it has used."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()

    def cpu_seconds() -> float:
        ours.send(True)
        return float(ours.recv())

    try:
        yield ours.recv(), cpu_seconds
    finally:
        process.kill()
        process.join()


def measure(agreement: Any, connections: Sequence[Any], case: str, cpu_seconds: Callable[[], float]) -> dict[str, Any]:
    """The last rank is the one that differs or is absent. A barrier stands for the model's broadcast."""
    prefix, last = os.urandom(4).hex(), len(connections) - 1
    stores = [CountingStore(torch.distributed.PrefixStore(prefix, connection)) for connection in connections]
    marks: list[tuple[float, float]] = []
    start = threading.Barrier(len(stores), lambda: marks.append((time.perf_counter(), cpu_seconds())))
    broadcast = threading.Barrier(len(stores))

    def act(rank: int) -> None:
        takes_part = (case, rank) != ("absent", last)
        start.wait(TIMEOUT.seconds)
        if takes_part:
            agreement.sign_in()
        broadcast.wait(TIMEOUT.seconds)
        if takes_part:
            check(agreement, 2**27 + ((case, rank) == ("differ", last)))

    errors = play(stores, act)
    wall, cpu = time.perf_counter() - marks[0][0], cpu_seconds() - marks[0][1]
    for error in errors[:last]:
        if not (error is None if case == "agree" else f"rank {last}" in str(error)):
            raise SystemExit(f"wrong verdict where ranks {case}: {error}")
    return {"wall": wall, "cpu": cpu, **sum((store.load for store in stores), Counter[str]())}


def load(source: Path | None) -> Any:
    importlib.import_module("deepspeed")  # first, since it imports the module when the overlay is installed
    if source is None:
        return importlib.import_module(MODULE)
    module = types.ModuleType(MODULE)
    module.__package__, module.__file__ = MODULE.rpartition(".")[0], importlib.import_module(MODULE).__file__
    exec(compile(source.read_text(), source, "exec"), vars(module))
    return module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[256, 1024, 4096], help="(default: %(default)s)")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="what the last rank does")
    parser.add_argument("--grace", type=float, default=2, help="seconds for an absent rank (default: %(default)s)")
    parser.add_argument("--runs", type=int, default=3, help="of each row, for its medians (default: %(default)s)")
    parser.add_argument("--source", type=Path, help="another version of the check's source, to measure instead")
    options = parser.parse_args()
    if min(options.ranks) < 2 or options.runs < 1:
        parser.error("it takes at least 2 ranks and 1 run")
    files, (allowed, most) = max(options.ranks) + 256, resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= most < files:
        parser.error(f"that many ranks need {files} open files, and the limit is {most}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, allowed), most))
    sys.setswitchinterval(1)  # or thousands of threads spend their time asking for the GIL
    agreement = load(options.source)
    agreement.GRACE_SECONDS = options.grace
    print(f"torch {torch.__version__}, {os.cpu_count()} cores, medians of {options.runs} runs")
    print(f"{'ranks':>6} {'case':>7} {'wall s':>8} {'server CPU s':>13} {'calls':>9} {'keys':>11} {'MB':>8}")
    with server() as (port, cpu_seconds):
        connections: list[Any] = []
        for ranks in options.ranks:
            while len(connections) < ranks:
                connections.append(torch.distributed.TCPStore("127.0.0.1", port, timeout=TIMEOUT))
            for case in options.cases:
                runs = [measure(agreement, connections[:ranks], case, cpu_seconds) for _ in range(options.runs)]
                row = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
                print(
                    f"{ranks:6} {case:>7} {row['wall']:8.2f} {row['cpu']:13.2f} {row['calls']:9.0f} "
                    f"{row['keys']:11.0f} {row['bytes'] / 1e6:8.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
