"""NCCL's stream rules, as of torch 2.8, over real gloo collectives.

A blocking call runs on the caller's stream. An asynchronous one runs on its group's stream, after the caller's queued
work, and holds its tensors until `wait()`, which orders the stream current then behind it. Neither blocks the host.
"""

from unittest import mock

import deepspeed.comm
import torch
from torch.utils._pytree import tree_map_only

from .kernels import tensors_in

# Method of DeepSpeed's backend -> the arguments that it writes. It reads its other tensors.
WRITTEN = {
    "all_reduce": ["tensor"],
    "reduce": ["tensor"],
    "broadcast": ["tensor"],
    "all_gather": ["tensor_list"],
    "all_gather_into_tensor": ["output_tensor"],
    "reduce_scatter": ["output"],
    "reduce_scatter_tensor": ["output_tensor"],
    "all_to_all_single": ["output"],
    "barrier": [],
}
POSITIONAL = ("tensor", "op", "group", "async_op")  # deepspeed.comm passes only all_reduce's arguments by position


class Work:
    def __init__(self, timeline, operation, tensors):
        self._timeline = timeline
        self._operation = operation
        self._tensors = tensors

    def wait(self):
        self._timeline.current.follow(self._operation.clock)
        self._tensors = None


def _run_on_copies(real, values, written):
    """gloo's threads let go of their tensors late, which would make frees, and so peaks, depend on timing."""
    copies = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), values)
    real(**{**copies, "async_op": False})
    for argument in written:
        for tensor, copy in zip(tensors_in(values[argument]), tensors_in(copies[argument]), strict=True):
            tensor.data.copy_(copy)


def collective_patches(timeline, memory, kernels):
    backend = deepspeed.comm.comm.cdb
    group_streams = {}

    def simulated(name):
        real = getattr(backend, name)

        def collective(*args, **kwargs):
            values = dict(zip(POSITIONAL, args, strict=False)) | kwargs
            stream = caller = timeline.current
            if values.get("async_op"):
                group = values.get("group")
                stream = group_streams.get(group) or group_streams.setdefault(
                    group, timeline.new_stream("NCCL stream")
                )
                stream.follow(caller.clock)
            with kernels.unwatched():
                _run_on_copies(real, values, WRITTEN[name])
            operation = stream.issue(name)
            for argument, value in values.items():
                for tensor in tensors_in(value):
                    memory.access(tensor, argument in WRITTEN[name], operation)
            if values.get("async_op"):
                return Work(timeline, operation, tensors_in(list(values.values())))
            if name == "barrier":
                stream.synchronize()
            return None

        return collective

    return [mock.patch.object(backend, name, simulated(name)) for name in WRITTEN]
