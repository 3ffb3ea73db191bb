"""Late collectives, and fences taken out."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import deepspeed.comm
import torch
from deepspeed.accelerator import get_accelerator
from simulator import simulate
from simulator.collectives import COALESCED, COALESCED_REDUCTION, DIRECT

from .models import stall
from .subject import mechanism


@contextlib.contextmanager
def late_collectives(names, milliseconds):
    backend = deepspeed.comm.comm.cdb
    functions = {name: function for function, (name, _) in DIRECT.items()}  # so the shortcuts are late too

    def late(collective):
        def call(*args, **kwargs):
            stall(milliseconds)
            return collective(*args, **kwargs)

        return call

    members = [(backend, functions.get(name, name)) for name in names]
    members += [(torch.distributed.ProcessGroup, COALESCED)] * ("all_gather_into_tensor" in names)
    members += [(torch.distributed.ProcessGroup, COALESCED_REDUCTION)] * ("reduce_scatter_tensor" in names)
    with contextlib.ExitStack() as stack:
        for owner, name in members:
            stack.enter_context(mock.patch.object(owner, name, late(getattr(owner, name))))
        yield


def coalescing():
    """Coalesce the tests' small weights, as a real model's large ones are."""
    return mock.patch.object(mechanism("common.collectives"), "_COALESCED_BYTES_PER_RANK", 64)


def with_room():
    """The tests' models leave none under their peak, and ZeRO-1 reduces speculatively only where there is some."""
    return mock.patch.object(mechanism("zero12.speculative"), "allocated_bytes", lambda: (0, 2**40))


def race_prone():
    """Late collectives on a GPU, and the simulator elsewhere."""
    if get_accelerator().device_name() != "cuda":
        return simulate()
    return late_collectives(["all_reduce", "reduce", "reduce_scatter_tensor", "all_gather_into_tensor"], 2)


@contextlib.contextmanager
def without_fence(method, *callers):
    """Skip the calls of a stream's `method`, or of `record_stream`, made from `callers` ("module.function")."""
    owner = torch.Tensor if method == "record_stream" else type(get_accelerator().current_stream())
    real = getattr(owner, method)
    skipped = []

    def fence(*args):
        code = sys._getframe(1).f_code
        if f"{Path(code.co_filename).stem}.{code.co_name}" in callers:
            skipped.append(code)
        else:
            real(*args)

    with mock.patch.object(owner, method, fence):
        yield
    assert skipped, f"{callers} never called {method}"
