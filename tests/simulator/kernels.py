"""Reports each tensor operation's reads, writes and allocations."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# These look at a tensor's shape, or only allocate.
NO_DATA_READ = {"_unsafe_view", "set_", "resize_", "is_pinned", "is_same_size", "_has_compatible_shallow_copy_type"}
# These return a value, or a shape, that the host needs.
HOST_WAITS = {"_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "_unique2", "allclose"}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value] if value.device.type == "cpu" and value.layout is torch.strided else []
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


class Kernels(TorchDispatchMode):
    def __init__(self, timeline, memory):
        super().__init__()
        self._timeline = timeline
        self._memory = memory
        self._watching = True

    @contextlib.contextmanager
    def unwatched(self):
        watching, self._watching = self._watching, False
        try:
            yield
        finally:
            self._watching = watching

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not self._watching or func.is_view or func.namespace == "profiler":
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if func.namespace == "c10d":
            raise NotImplementedError(f"the simulator doesn't know this way to the collective {name}")
        values = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        accesses = [
            (tensor, bool(argument.alias_info and argument.alias_info.is_write))
            for argument in func._schema.arguments
            for tensor in tensors_in(values.get(argument.name))
        ]
        for tensor, _ in accesses:
            self._memory.block(tensor)
        stream = self._timeline.current
        result = func(*args, **kwargs)
        created = [tensor for tensor in tensors_in(result) if not self._memory.knows(tensor)]
        for tensor in created:
            self._memory.allocate(tensor, stream)
        if "empty" in name or name in NO_DATA_READ:
            return result
        if name.endswith("_like") or name.startswith("new_"):
            accesses = []
        operation = stream.issue(name)
        for tensor, writes in accesses + [(tensor, True) for tensor in created]:
            self._memory.access(tensor, writes, operation)
        if name in HOST_WAITS:
            stream.synchronize()
        return result
