"""NCCL's stream rules, as of torch 2.8, over real gloo collectives.

A blocking call runs on the caller's stream. An asynchronous one runs on its group's stream, after the caller's queued
work, and holds its tensors until `wait()`, which orders the stream current then behind it. Neither blocks the host.
"""

from unittest import mock

import deepspeed.comm
import torch
from harness.subject import mechanism

from .kernels import tensors_in

# Method of DeepSpeed's backend -> the arguments that it writes. It reads its other tensors.
WRITTEN = {
    "all_reduce": ["tensor"],
    "reduce": ["tensor"],
    "broadcast": ["tensor"],
    "all_gather": ["tensor_list"],
    "reduce_scatter": ["output"],
    "all_to_all_single": ["output"],
    "barrier": [],
}
POSITIONAL = ("tensor", "op", "group", "async_op")  # deepspeed.comm passes only all_reduce's arguments by position
# torch's own functions, which the backend's methods and ZeRO-3's shortcuts both call -> (its name here, its arguments)
DIRECT = {
    "all_gather_function": ("all_gather_into_tensor", ("output_tensor", "input_tensor")),
    "reduce_scatter_function": ("reduce_scatter_tensor", ("output", "input")),
}
COALESCED, COALESCED_REDUCTION = (
    next(name for name in names if hasattr(torch.distributed.ProcessGroup, name))
    for names in (
        ("all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
        ("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
    )
)


class Work:
    def __init__(self, timeline, operation, tensors):
        self._timeline = timeline
        self._operation = operation
        self._tensors = tensors

    def is_completed(self):
        return True  # the host is about to wait for it anyway

    def wait(self):
        self._timeline.current.follow(self._operation.clock)
        self._tensors = None


def _copied(value):
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return [_copied(item) for item in value] if isinstance(value, list | tuple) else value


def _run_on_copies(real, values, written):
    """gloo's threads let go of their tensors late, which would make frees, and so peaks, depend on timing."""
    copies = {name: _copied(value) for name, value in values.items()}
    real(**{**copies, "async_op": False})
    for argument in written:
        for tensor, copy in zip(tensors_in(values[argument]), tensors_in(copies[argument]), strict=True):
            tensor.data.copy_(copy)


def collective_patches(timeline, memory):
    backend = deepspeed.comm.comm.cdb
    group_streams = {}

    def simulated(name, real, written, positional=POSITIONAL):
        def collective(*args, **kwargs):
            values = dict(zip(positional, args, strict=False)) | kwargs
            stream = caller = timeline.current
            if values.get("async_op"):
                group = values.get("group")
                stream = group_streams.get(group) or group_streams.setdefault(
                    group, timeline.new_stream("NCCL stream")
                )
                stream.follow(caller.clock)
            with torch._C._DisableTorchDispatch():
                _run_on_copies(real, values, written)
            operation = stream.issue(name)
            for argument, value in values.items():
                for tensor in tensors_in(value):
                    memory.access(tensor, argument in written, operation, memory.block(tensor))
            if values.get("async_op"):
                return Work(timeline, operation, tensors_in(list(values.values())))
            if name == "barrier":
                stream.synchronize()
            return None

        return collective

    def coalesced(method, name, real):
        def finished(group, outputs, sources, options, async_op):
            for output, source in zip(outputs, sources, strict=True):  # gloo's coalesced gather can crash
                real(output, source, group=group)

        def call(group, outputs, sources, options):
            collective = simulated(name, finished, ["outputs"])
            return collective(group=group, outputs=outputs, sources=sources, options=options, async_op=options.asyncOp)

        return mock.patch.object(torch.distributed.ProcessGroup, method, call)

    def all_gather_object(*args, real=torch.distributed.all_gather_object):
        """It touches no tensor of the job's, and the host waits for its result."""
        with torch._C._DisableTorchDispatch():
            real(*args)
        timeline.current.synchronize()

    stand_ins = {name: simulated(name, getattr(backend, name), written) for name, written in WRITTEN.items()}
    for function, (name, arguments) in DIRECT.items():
        stand_ins[function] = simulated(name, getattr(backend, function), arguments[:1], arguments)
    return [
        mock.patch.multiple(backend, **stand_ins),
        mock.patch.object(torch.distributed, "all_gather_object", all_gather_object),
        mock.patch.object(torch.distributed, "get_backend", lambda group=None: "simulated"),
        mock.patch.object(mechanism("common.collectives"), "is_gloo", lambda _: False),  # which remembers
        coalesced(COALESCED, "all_gather_into_tensor_coalesced", backend.all_gather_function),
        coalesced(COALESCED_REDUCTION, "reduce_scatter_tensor", backend.reduce_scatter_function),
    ]
