"""The peak of tensor memory on a CPU, whose allocator keeps no statistics."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Counts the storage that is made inside the block, or that is grown there from nothing, as FSDP2's is."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._counted: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = _storages((args, kwargs))
        self._counted.update({key: storage for key, storage in _storages(result).items() if key not in inputs})
        if func.overloadpacket is torch.ops.fsdp.split_with_sizes_copy:
            self._counted.update(_storages(kwargs["out"]))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._counted.values()))
        return result


def _storages(tree: Any) -> dict[int, torch.UntypedStorage]:
    tensors = [leaf for leaf in tree_leaves(tree) if type(leaf) in (torch.Tensor, torch.nn.Parameter)]
    return {tensor.untyped_storage()._cdata: tensor.untyped_storage() for tensor in tensors}
