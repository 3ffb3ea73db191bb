"""Weights that hold their numbers in an inner tensor, as TorchAO's do."""

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_KEEP_THE_WRAPPER = {aten.detach, aten._to_copy, aten.clone, aten.view, aten.slice, aten.t, aten.new_empty_strided}


class Wrapped(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Wrapped(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return cls(result) if func.overloadpacket in _KEEP_THE_WRAPPER else result


def wrap(layer):
    layer.weight = nn.Parameter(Wrapped(layer.weight.detach()), layer.weight.requires_grad)
