"""Sends the methods of `DistributedTest` classes to the ranks."""

import inspect
import os

import pytest
from harness import DistributedTest
from harness.imports import quick_imports

with quick_imports():
    import torch
    from harness.driver import Ranks
    from harness.older_releases import reason_to_skip

RANKS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--launched", action="store_true", help="use the deepspeed launcher's ranks (set by tests/unit)")


def pytest_sessionstart(session):
    # gloo's reader thread preempts the thread whose lock it then spins on. On few cores that makes a collective take
    # four times as long. Under this policy, which child processes inherit, a thread that wakes preempts no other.
    if hasattr(os, "SCHED_BATCH") and not torch.cuda.device_count():
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    session.config.stash[RANKS] = {False: Ranks.launched()} if session.config.getoption("launched") else {}


def pytest_sessionfinish(session):
    for ranks in session.config.stash[RANKS].values():
        ranks.close()


def pytest_report_header():
    import deepspeed

    from deepspeed_overlay import enable
    from deepspeed_overlay.activation import current_route

    enable()
    where = os.path.dirname(deepspeed.__file__)
    return f"route: {current_route().value}, DeepSpeed {deepspeed.__version__} in {where}, torch {torch.__version__}"


def _is_distributed(cls):
    return cls is not None and issubclass(cls, DistributedTest)


def pytest_generate_tests(metafunc):
    if _is_distributed(metafunc.cls) and isinstance(metafunc.cls.world_size, list):
        metafunc.fixturenames.append("world_size")
        metafunc.parametrize("world_size", metafunc.cls.world_size, ids="{}ranks".format)


def _world_size(item):
    if not _is_distributed(item.cls):
        return 0
    return item.callspec.params["world_size"] if isinstance(item.cls.world_size, list) else item.cls.world_size


def pytest_collection_modifyitems(items):
    items.sort(key=_world_size)  # a change of size starts new ranks
    for item in items:
        if reason := reason_to_skip(item.name):
            item.add_marker(pytest.mark.skip(reason))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    item, cls = pyfuncitem, pyfuncitem.cls
    if not _is_distributed(cls):
        return None
    has_gpu = torch.cuda.device_count() > 0
    if cls.device == "cuda" and not has_gpu:
        pytest.skip("needs CUDA: the CPU has no streams to race or overlap")
    cpu_only = has_gpu and cls.device == "cpu"
    pools = item.config.stash[RANKS]
    if cpu_only not in pools:
        pools[cpu_only] = Ranks.local(cpu_only)
    world_size = _world_size(item)
    if world_size > pools[cpu_only].capacity:
        pytest.skip(f"needs {world_size} ranks, and {pools[cpu_only].capacity} were launched")
    arguments = {name: item.funcargs[name] for name in inspect.signature(item.obj).parameters}
    if "tmp_path" in arguments:
        arguments["tmp_path"] = str(arguments["tmp_path"])
    job = {"module": item.module.__name__, "class": cls.__name__, "method": item.originalname, "arguments": arguments}
    job |= {key: os.environ.get(key.upper()) for key in ("without_fence", "without_agreement")}  # the mutation check's
    timeout = float(os.environ.get("MUTANT_SECONDS", cls.timeout))
    _report(pools[cpu_only].run(world_size, job, timeout))
    return True


def _report(results):
    failures = {}
    for rank, (outcome, detail) in enumerate(results):
        if outcome == "failed":
            failures.setdefault(detail, []).append(rank)
    if failures:
        pytest.fail("\n".join(f"rank {ranks}: {detail}" for detail, ranks in failures.items()), pytrace=False)
    for outcome, detail in results:
        if outcome == "skipped":
            pytest.skip(detail)
