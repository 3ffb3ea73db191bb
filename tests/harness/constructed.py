"""Builds traces and snapshots whose answers are known. Times are in milliseconds."""

import json
import pickle

COMPUTE_STREAM, SIDE_STREAM = 7, 20
MAIN_THREAD, AUTOGRAD_THREAD = 1, 2


class Timeline:
    """Operations are added in the order of their launch."""

    def __init__(self, rank=0, world_size=1, clock=0):
        self.events, self.launches = [], 0
        self.header = {"distributedInfo": {"backend": "nccl", "rank": rank, "world_size": world_size}}
        self.clock = 1e6 + 1000 * clock

    def forward(self, start, end, stream=COMPUTE_STREAM):
        return self._launch("gemm", start, end, stream)

    def backward(self, start, end):
        return self._launch("gemm", start, end, COMPUTE_STREAM, "MmBackward0")

    def recompute(self, start, end):
        self._host("user_annotation", "zero_overlay::recompute", AUTOGRAD_THREAD, self.launches + 0.95)
        return self.backward(start, end)

    def reduce(self, start, end, stream=SIDE_STREAM, name="allreduce", megabytes=2):
        return self._collective(name, megabytes * 2**19, start, end, stream, "torch::autograd::AccumulateGrad")

    def gather(self, start, end, node="MmBackward0"):
        return self._collective("_allgather_base", 10**6, start, end, SIDE_STREAM, node)

    def label(self, name):
        self._host("user_annotation", name, MAIN_THREAD, self.launches + 0.6)
        return self

    def norm(self, start, end):
        return self._collective("allreduce", 1, start, end, COMPUTE_STREAM, None)

    def copy(self, start, end):
        self._launch("Memcpy DtoH", start, end, SIDE_STREAM, "torch::autograd::AccumulateGrad")
        self.events[-1]["cat"] = "gpu_memcpy"
        return self

    def send(self, start, end):
        return self._collective("send", 10**6, start, end, SIDE_STREAM, None)

    def update(self, start, end, host_ms=0.0003):
        self._host("user_annotation", "Optimizer.step#AdamW.step", MAIN_THREAD, self.launches + 0.5)
        self.events[-1]["dur"] = 1000 * host_ms
        return self._launch("adam", start, end, COMPUTE_STREAM)

    def write(self, path):
        path.write_text(json.dumps({**self.header, "traceEvents": self.events}))
        return path

    def _collective(self, name, size, start, end, stream, node):
        args = {"Collective name": name, "In msg nelems": size, "dtype": "BFloat16", "Process Group Name": "0"}
        return self._launch("ncclDevKernel_Generic", start, end, stream, node, **args)

    def _launch(self, name, start, end, stream, node=None, **args):
        self.launches += 1
        thread, args["correlation"] = AUTOGRAD_THREAD if node else MAIN_THREAD, self.launches
        if node:
            self._host("cpu_op", f"autograd::engine::evaluate_function: {node}", thread, self.launches - 0.1)
        self._host("cuda_runtime", "cudaLaunchKernel", thread, self.launches, correlation=self.launches)
        times = {"ts": self.clock + 1000 * start, "dur": 1000 * (end - start)}
        self.events.append({"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": stream, **times, "args": args})
        return self

    def _host(self, category, name, thread, moment, **args):
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "pid": 9, "tid": thread, "ts": moment, "dur": 0.3, "args": args}
        )


def stalled(timeline=None, t=0):
    """A forward, then a backward of three kernels that waits 30 ms for its first reduction and leaves 5 to flush."""
    timeline = timeline or Timeline()
    timeline.forward(t, t + 100).backward(t + 100, t + 120).reduce(t + 120, t + 170).backward(t + 120, t + 140)
    return timeline.reduce(t + 170, t + 175).backward(t + 170, t + 230).reduce(t + 230, t + 235)


def frames(*places):
    """Each place is "file:function", innermost first."""
    return [dict(zip(("filename", "name"), place.split(":"), strict=True), line=1) for place in places]


def write_snapshot(path, history, resident=()):
    """`history` holds (ms, action, address, size, frames), and `resident` (address, size, frames)."""
    blocks = [
        {"address": address, "size": size, "requested_size": size, "state": "active_allocated", "frames": stack}
        for address, size, stack in resident
    ]
    keys = ("time_us", "action", "addr", "size", "frames")
    events = [dict(zip(keys, (1000 * ms, *rest), strict=True)) for ms, *rest in history]
    segments = [{"device": 1, "address": 0, "blocks": blocks}]
    path.write_bytes(pickle.dumps({"segments": segments, "device_traces": [[], events]}))
    return path
