# SPDX-License-Identifier: Apache-2.0
"""Skips the wrappers that have nothing to do. On short sequences ZeRO-3 waits for the host."""

import weakref
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.comm.torch import TorchBackend
from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3
from deepspeed.utils.torch import required_torch_version

from .lean_linear import lean_linear

_needs_staging: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def all_gather(output: torch.Tensor, shard: torch.Tensor, group: Any) -> None:
    if _wrappers_are_idle("all_gather_into_tensor", output.device, group):
        dist.comm.cdb.all_gather_function(output, shard, group=group)
    else:
        dist.all_gather_into_tensor(output, shard, group=group)


def reduce_scatter(output: torch.Tensor, source: torch.Tensor, group: Any) -> None:
    if _wrappers_are_idle("reduce_scatter_tensor", output.device, group):
        dist.comm.cdb.reduce_scatter_function(output, source, group=group)
    else:
        dist.reduce_scatter_tensor(output, source, group=group)


def can_coalesce(device: torch.device) -> bool:
    """Whether ``all_gather_each`` may be used. Before torch 2.8 it would call ``record_stream`` on the outputs."""
    return required_torch_version(min_version=2.8) and _wrappers_are_idle("all_gather_into_tensor", device, None)


def all_gather_each(outputs: list[torch.Tensor], shards: list[torch.Tensor], group: Any) -> None:
    """Several gathers in one launch on the current stream, with no copy. ``deepspeed.comm`` has no such call."""
    group = group or torch.distributed.group.WORLD
    options = torch.distributed.distributed_c10d.AllgatherOptions()
    options.asyncOp = False
    gather = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced
    work = gather(outputs, shards, options)
    if work is not None:
        work.wait()


def _wrappers_are_idle(collective: str, device: torch.device, group: Any) -> bool:
    """They log, use ROCm's copy engines, and take device tensors through the host for gloo."""
    backend = dist.comm.cdb
    if type(backend) is not TorchBackend or collective in vars(backend) or dist.comm.comms_logger.enabled:
        return False
    group = group or torch.distributed.group.WORLD
    if (staged := _needs_staging.get(group)) is None:
        staged = _needs_staging[group] = torch.distributed.get_backend(group) == "gloo"
    return not ((staged or torch.version.hip) and device.type == "cuda")


def shorten_linear() -> None:
    """Sends the usual case to ``lean_linear``, and the rest straight to C++ unless torch.func needs the detour."""
    torch._dynamo.eval_frame.skip_code(_apply.__code__)  # torch.compile fails on it, and skips torch's own too
    LinearFunctionForZeroStage3.apply = classmethod(_apply)


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or torch._C._are_functorch_transforms_active():
        return super(LinearFunctionForZeroStage3, function).apply(*args, **kwargs)
    x, weight, *bias = args
    usual = hasattr(weight, "ds_gathered") and weight.dim() == 2 and type(x) is torch.Tensor and x.dim() > 1
    if usual and function is LinearFunctionForZeroStage3 and not torch._C._is_any_autocast_enabled():
        return lean_linear(x, weight, *bias or [None])
    return super(torch.autograd.Function, function).apply(*args)
