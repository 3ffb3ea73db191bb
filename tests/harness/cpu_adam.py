"""DeepSpeedCPUAdam for the tests. It takes a minute to compile, so releases with the same source share one build."""

import contextlib
import functools
import gc
import hashlib
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import cpuinfo
import deepspeed
import filelock
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import cpu_adam

from .processes import ROOT

SOURCES = ("adam/cpu_adam.cpp", "adam/cpu_adam_impl.cpp", "includes/cpu_adam.h", "includes/simd.h")
PIECE = 128
REGISTERED = {}  # the size of the memory at each address that the simulated driver has pinned


def share_the_build():
    """For the rest of this process. It also asks what the CPU is only once, since that takes a second."""
    builder, load = cpu_adam.CPUAdamBuilder, cpu_adam.CPUAdamBuilder.load
    builder.load = lambda self, verbose=False: _built(builder, load)
    cpuinfo.get_cpu_info = cpu_adam.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)


@functools.cache
def _built(builder, load):
    texts = [(Path(deepspeed.__file__).parent / "ops/csrc" / name).read_bytes() for name in SOURCES]
    machine = torch.__version__, torch.backends.cpu.get_cpu_capability(), get_accelerator().device_name()
    folder = ROOT / "build/cpu_adam" / hashlib.sha256(repr((texts, machine)).encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        if not (library := folder / "cpu_adam/cpu_adam.so").exists():
            tools = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # ninja
            with mock.patch.dict(os.environ, TORCH_EXTENSIONS_DIR=str(folder), PATH=tools):
                return load(builder())
    spec = importlib.util.spec_from_file_location("cpu_adam", library)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@contextlib.contextmanager
def small_pieces():
    """Treats the tests' partitions as a real model's. Yields a mock that counts the device's steps."""
    from .subject import mechanism  # which puts the fixes in force, as a rank that only starts must not

    pieces = mechanism("offload.pieces")
    sizes = {"_PIECE_NUMEL": PIECE, "_PIECES_AT_ONCE": 2, "_UPLOADS_IN_FLIGHT": 2}
    on_the_device, start = mock.Mock(), pieces._DeviceWorker.start

    def counted(*args):
        on_the_device()
        start(*args)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(pieces, **sizes, allocated_bytes=lambda: (0, 2**40)))
        stack.enter_context(mock.patch.object(pieces._DeviceWorker, "start", counted))
        stack.enter_context(mock.patch.object(mechanism("offload.pinned"), "_LEAST_BYTES", 1))
        for patch in (
            _as_on_a_gpu(pieces, mechanism("offload.pinned")) if get_accelerator().device_name() == "cpu" else ()
        ):
            stack.enter_context(patch)
        yield on_the_device
        while gc.collect():  # the simulated driver must still be there to unpin
            pass


def _as_on_a_gpu(pieces, pinned):
    """The simulator takes the host's work for the current stream's, and torch's root on a CPU is a bit off."""
    accelerator, switched_to = get_accelerator(), pieces.switched_to

    def after_the_hosts_work(stream):
        accelerator.current_stream().synchronize()
        return switched_to(stream)

    def register(address, nbytes):
        REGISTERED[address] = nbytes
        return True

    def unregister(address):
        REGISTERED.pop(address, None)

    def is_pinned(tensor):
        return any(0 <= tensor.data_ptr() - address < nbytes for address, nbytes in REGISTERED.items())

    REGISTERED.clear()
    yield mock.patch.object(pieces, "switched_to", after_the_hosts_work)
    yield mock.patch.object(accelerator, "is_pinned", is_pinned)
    yield mock.patch.multiple(pinned, _can_register=lambda: True, _register=register, _unregister=unregister)
    yield mock.patch.object(torch, "sqrt", lambda numbers, out: out.copy_(numbers.double().sqrt()))
