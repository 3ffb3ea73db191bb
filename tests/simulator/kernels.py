"""Reports each tensor operation's reads, writes and allocations."""

import functools
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# These look at a tensor's shape, or only allocate.
NO_DATA_READ = {"_unsafe_view", "set_", "resize_", "is_pinned", "is_same_size", "_has_compatible_shallow_copy_type"}
# These return a value, or a shape, that the host needs.
HOST_WAITS = {"_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "_unique2", "allclose"}
NO_TENSORS = {"bool", "int", "List[int]", "Optional[bool]", "Optional[int]", "Optional[Device]"}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value] if value.is_cpu and value.layout is torch.strided else []
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


class Kernel(NamedTuple):
    name: str
    arguments: list  # (position, name, whether it is written) of those that can hold tensors
    runs: bool
    reads_arguments: bool


@functools.cache
def describe(func):
    """None for an operator that neither allocates nor touches memory."""
    if func.is_view or func.namespace == "profiler":
        return None
    name = func.overloadpacket.__name__
    if func.namespace == "c10d":
        raise NotImplementedError(f"the simulator doesn't know this way to the collective {name}")
    arguments = [
        (position, argument.name, bool(argument.alias_info and argument.alias_info.is_write))
        for position, argument in enumerate(func._schema.arguments)
        if str(argument.type) not in NO_TENSORS
    ]
    runs = "empty" not in name and name not in NO_DATA_READ
    return Kernel(name, arguments, runs, not name.endswith("_like") and not name.startswith("new_"))


class Kernels(TorchDispatchMode):
    def __init__(self, timeline, memory):
        super().__init__()
        self._timeline = timeline
        self._memory = memory

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the guard would wrap every operation

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        kernel = describe(func)
        if kernel is None:
            if func is torch.ops.aten.lift_fresh.default:  # all that shows of torch.tensor()'s allocation
                for tensor in tensors_in(args):
                    self._memory.block(tensor).home = self._timeline.current
            return func(*args, **kwargs)
        memory = self._memory
        accesses = [
            (tensor, writes, memory.block(tensor))
            for position, name, writes in kernel.arguments
            for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(name))
        ]
        stream = self._timeline.current
        with torch._C.DisableTorchFunctionSubclass():  # a real kernel gives a subclass no second chance to wait
            result = func(*args, **kwargs)
        created = [tensor for tensor in tensors_in(result) if not memory.knows(tensor)]
        created = [(tensor, True, memory.allocate(tensor, stream)) for tensor in created]
        if kernel.runs:
            operation = stream.issue(kernel.name)
            for tensor, writes, block in accesses + created if kernel.reads_arguments else created:
                memory.access(tensor, writes, operation, block)
            if kernel.name in HOST_WAITS:
                stream.synchronize()
        return result
