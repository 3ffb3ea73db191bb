"""The pytest plugin of ``upstream_tests``. It forks each test, and each of its ranks, from one warm process."""

import contextlib
import functools
import gc
import importlib
import inspect
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import cpuinfo  # type: ignore[import-untyped]
import deepspeed
import pytest
import torch
from _pytest.runner import runtestprotocol
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder
from torch.nn.parallel import DistributedDataParallel

from deepspeed_overlay import enable
from deepspeed_overlay.activation import Route, current_route

from .upstream_tests import FAILED, PASSED, SKIPPED, Result, Results

_FORK = multiprocessing.get_context("fork")
_SECONDS_TO_FAIL_TOO = 1  # how long the other ranks may go on after one has failed
_LATE_IMPORTS = (  # An engine imports these as it starts.
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.comm.mori",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--comparison", type=json.loads, help="the settings of scripts.dev.upstream_tests, as JSON")


def pytest_sessionstart(session: pytest.Session) -> None:
    settings = SimpleNamespace(**session.config.getoption("comparison"))
    enable()
    if (current_route() is Route.STOCK) != (settings.side == "stock"):
        raise pytest.UsageError(f"the run for {settings.side} got the route '{current_route().value}'")
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # tests/conftest.py says why
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo serves, with nothing to compile
    _admit_the_cpu()
    # Older checkpoint tests compare this attribute first. Newer engines lack it, and the others set their own.
    deepspeed.DeepSpeedEngine.sparse_tensor_module_names = set()
    common: Any = importlib.import_module("unit.common")
    if not hasattr(common.DistributedExec, "_launch_with_file_store"):
        raise pytest.UsageError("this revision's tests start their ranks in a way that the plugin doesn't know")
    common.DistributedExec._launch_with_file_store = _launch
    common.reduce_boolean_flags = _combine_flags
    session.config.pluginmanager.register(Runner(settings))


def pytest_collectstart(collector: pytest.Collector) -> None:
    """Declares a module's distributed fixtures. They are classes, which pytest has ignored since 8.4."""
    if not isinstance(collector, pytest.Module):
        return
    with contextlib.suppress(collector.CollectError, pytest.skip.Exception):  # pytest reports these as it collects
        members = vars(collector.obj)
        for name, member in list(members.items()):
            if inspect.isclass(member) and hasattr(member, "is_dist_fixture") and not inspect.isabstract(member):
                members[f"{name}_fixture"] = _as_fixture(name, member)


def _as_fixture(name: str, fixture_class: type) -> object:
    @pytest.fixture(name=name)
    def run(request: pytest.FixtureRequest) -> None:
        fixture_class()(request)

    return run


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if "::TestDynamicOffloadStates" in item.nodeid:
            item.add_marker(pytest.mark.skip("It expects the device's memory to fall, and here that is the host's."))


def _admit_the_cpu() -> None:
    """Lets the tests run that take a GPU for granted, and need nothing of it."""
    accelerator = type(get_accelerator())
    accelerator.is_fp16_supported = lambda self: True  # torch computes in both 16-bit types on any CPU
    vars(importlib.import_module("unit.util"))["bf16_required_version_check"] = lambda *args, **kwargs: True
    accelerator.current_device = lambda self: "cpu"  # The tests give it to torch as a device.
    initialize = DistributedDataParallel.__init__

    def without_devices(*args: Any, device_ids: Any = None, output_device: Any = None, **kwargs: Any) -> None:
        initialize(*args, **kwargs)

    cast(Any, DistributedDataParallel).__init__ = without_devices


def _combine_flags(flag: bool, op: Callable[[list[bool]], bool] = all) -> bool:
    """Stands in for the tests' helper, which gathers a tensor with no dimensions. gloo refuses that."""
    flags = [flag]
    if torch.distributed.is_initialized():
        flags *= torch.distributed.get_world_size()
        torch.distributed.all_gather_object(flags, bool(flag))
    return op(flags)


class Runner:
    """The run of one side's tests, each in a process group that is killed when the test ends or its time is up."""

    def __init__(self, settings: SimpleNamespace) -> None:
        self._settings = settings
        self._results = Results(Path(settings.folder))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        side, results = self._settings.side, self._results
        if side == "fixes":
            results.select([item.nodeid for item in session.items])
        if session.testsfailed or session.config.option.collectonly:
            return True
        due = set(results.due(side, self._settings.all_on_stock))
        items = [item for item in _in_rounds(session.items) if item.nodeid in due]
        if items:
            _warm_up()
        began = time.monotonic()
        for number, item in enumerate(items, 1):
            if side == "fixes" and time.monotonic() - began > self._settings.minutes * 60:
                break
            start = time.monotonic()
            results.add(side, item.nodeid, result := self._run(item))
            seconds = time.monotonic() - start
            print(f"{side} {number}/{len(items)} {result.outcome} in {seconds:.1f} s: {item.nodeid}", flush=True)
        return True

    def _run(self, item: pytest.Item) -> Result:
        reader, writer = _FORK.Pipe(duplex=False)
        process = _FORK.Process(target=_run_test, args=(item, writer, self._settings.timeout))
        process.start()
        writer.close()
        try:
            if reader.poll(self._settings.timeout):
                return reader.recv()
            return Result(FAILED, f"The test didn't end within {self._settings.timeout:g} seconds.")
        except EOFError:
            return Result(FAILED, "The test's process died.")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(cast(int, process.pid), signal.SIGKILL)
            process.kill()  # in case it hasn't made its group yet
            process.join()
            reader.close()


def _in_rounds(items: list[pytest.Item]) -> list[pytest.Item]:
    """One case of every test function, then a second, and so on. A function's cases come in a fixed, mixed order."""
    functions = defaultdict(list)
    for item in items:
        functions[item.nodeid.partition("[")[0]].append(item)
    rounds: dict[pytest.Item, int] = {}
    for name, cases in functions.items():
        random.Random(name).shuffle(cases)
        rounds |= {case: place for place, case in enumerate(cases)}
    return sorted(items, key=rounds.__getitem__)


def _warm_up() -> None:
    """Does once what every rank would otherwise spend seconds on."""
    for name in _LATE_IMPORTS:
        with contextlib.suppress(ImportError):  # Not every release has each.
            importlib.import_module(name)
    CPUAdamBuilder().load()
    FusedAdamBuilder().load()
    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
    cpuinfo.get_cpu_info()
    gc.collect()
    gc.freeze()


def _run_test(item: pytest.Item, writer: Connection, timeout: float) -> None:
    os.setsid()
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))  # in case pytest is killed during a hang
    signal.alarm(int(timeout) + 10)
    reports = runtestprotocol(item, log=False)
    result = Result(PASSED)
    if failed := next((report for report in reports if report.failed), None):
        crash = getattr(failed.longrepr, "reprcrash", None)
        reason = (crash.message if crash else failed.longreprtext).strip().partition("\n")[0]
        reason = reason.removeprefix("Failed: ")
        result = Result(FAILED, reason, "\n".join([failed.longreprtext, failed.capstdout, failed.capstderr]))
    elif skipped := next((report for report in reports if report.skipped), None):
        result = Result(SKIPPED, skipped.longrepr[2] if isinstance(skipped.longrepr, tuple) else "Expected to fail.")
    writer.send(result)


def _launch(test: Any, request: pytest.FixtureRequest, world_sizes: int | list[int]) -> None:
    """Stands in for the tests' launcher, which starts cold processes and waits for all ranks after one has failed."""
    for world_size in [world_sizes] if isinstance(world_sizes, int) else world_sizes:
        store = request.getfixturevalue("tmp_path_factory").mktemp("store") / "file"
        results = _run_ranks(test, world_size, f"file://{store}")
        if failures := [result for result in results if result.outcome == FAILED]:
            pytest.fail("\n".join([failures[0].reason, *(result.detail for result in failures)]), pytrace=False)
        for result in results:
            if result.outcome == SKIPPED:
                pytest.skip(result.reason)


def _run_ranks(test: Any, world_size: int, store: str) -> list[Result]:
    """The results of the ranks that ended, in the order of the ranks."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    ranks = {}
    for rank in range(world_size):
        reader, writer = _FORK.Pipe(duplex=False)
        ranks[reader] = _FORK.Process(target=_run_rank, args=(test, writer, rank, world_size, port, store))
        ranks[reader].start()
        writer.close()
    results: dict[Connection, Result] = {}
    running, patience = list(ranks), None
    while running and (ready := wait(running, patience)):
        running.remove(reader := cast(Connection, ready[0]))
        try:
            results[reader] = reader.recv()
        except EOFError:
            ranks[reader].join()
            reason = f"A rank died with the exit code {ranks[reader].exitcode}."
            results[reader] = Result(FAILED, reason, reason)
        if results[reader].outcome == FAILED:
            patience = _SECONDS_TO_FAIL_TOO
    for process in ranks.values():
        process.kill()
        process.join()
    return [results[reader] for reader in ranks if reader in results]


def _run_rank(test: Any, writer: Connection, rank: int, world_size: int, port: int, store: str) -> None:
    test.non_daemonic_procs = False  # so that a skip's message is returned
    try:
        skip = test._dist_run(rank, world_size, port, store)
        result = Result(SKIPPED, skip) if skip else Result(PASSED)
    except pytest.xfail.Exception as error:
        result = Result(SKIPPED, f"Expected to fail: {error}")
    except BaseException as error:
        result = Result(FAILED, f"{type(error).__name__}: {error}", f"Rank {rank}: {traceback.format_exc()}")
    sys.stdout.flush()
    sys.stderr.flush()
    writer.send(result)
    signal.pause()  # The other ranks may still be receiving from this one.
