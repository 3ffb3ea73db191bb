"""Puts the simulated device under DeepSpeed for the length of a `with` block."""

import contextlib
import random
from concurrent import futures
from unittest import mock

import deepspeed.comm
import torch
from deepspeed.accelerator import real_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

from .autograd_streams import BackwardPass
from .collectives import collective_patches
from .kernels import Kernels
from .memory import Memory
from .threads import LateWorker
from .timeline import Event, Timeline


class RaceError(AssertionError):
    def __init__(self, races):
        distinct = {(race.earlier.operation.source, race.later.operation.source): race for race in reversed(races)}
        shown = "\n".join(str(race) for race in list(distinct.values())[::-1][:5])
        super().__init__(f"{len(races)} unordered accesses, from {len(distinct)} pairs of lines:\n{shown}")


class SimulatedAccelerator(CPU_Accelerator):
    def __init__(self, timeline, memory):
        super().__init__()
        self.timeline = timeline
        self.memory = memory

    def is_synchronized_device(self):
        return False

    def use_host_timers(self):
        return True

    def Stream(self, priority=0):
        return self.timeline.new_stream()

    def Event(self, enable_timing=False):
        return Event(self.timeline, enable_timing)

    @contextlib.contextmanager
    def stream(self, stream):
        previous = self.timeline.current
        self.timeline.current = stream or previous
        try:
            yield
        finally:
            self.timeline.current = previous

    def current_stream(self, device_index=None):
        return self.timeline.current

    def default_stream(self, device_index=None):
        return self.timeline.default

    def synchronize(self, device_index=None):
        self.timeline.synchronize()

    def device_count(self):
        return 1

    def memory_stats(self, device_index=None):
        return {
            "num_alloc_retries": self.memory.retries,
            "active_bytes.all.peak": self.memory.peak_bytes,
            "allocated_bytes.all.current": self.memory.allocated_bytes,
            "allocated_bytes.all.peak": self.memory.allocated_peak_bytes,
        }

    def max_memory_allocated(self, device_index=None):
        return self.memory.peak_bytes

    def memory_allocated(self, device_index=None):
        return self.memory.allocated_bytes

    def reset_peak_memory_stats(self, device_index=None):
        self.memory.peak_bytes = self.memory.allocated_peak_bytes = self.memory.allocated_bytes


@contextlib.contextmanager
def simulate(query="late"):
    """Yields the accelerator, and raises `RaceError` at the end if anything raced.

    `query()` on work that nobody waited for says "not done" when `query` is "late", "done" when it is "early", and
    either when it is a seed. A race is raised only at the end so that the ranks stay in step.
    """
    coin = random.Random(query)
    timeline = Timeline({"late": lambda: False, "early": lambda: True}.get(query, lambda: coin.random() < 0.5))
    memory = Memory(timeline)
    kernels = Kernels(timeline, memory)
    accelerator = SimulatedAccelerator(timeline, memory)
    run_backward = torch.autograd._engine_run_backward

    def backward(outputs, *args, **kwargs):
        roots = [getattr(output, "grad_fn", None) or getattr(output, "node", None) for output in outputs]
        backward_pass = BackwardPass(timeline, memory, [root for root in roots if root is not None])
        return backward_pass.run(lambda: run_backward(outputs, *args, **kwargs))

    def record_stream(tensor, stream):
        memory.block(tensor).recorded.add(stream)

    patches = [
        mock.patch.object(real_accelerator, "ds_accelerator", accelerator),
        mock.patch.object(torch.autograd, "_engine_run_backward", backward),
        mock.patch.object(torch.Tensor, "record_stream", record_stream),
        mock.patch.object(futures, "ThreadPoolExecutor", LateWorker),
        *(collective_patches(timeline, memory) if deepspeed.comm.is_initialized() else []),
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(memory.close)
        for context in [*patches, kernels]:
            stack.enter_context(context)
        yield accelerator
    if memory.races:
        raise RaceError(memory.races)
