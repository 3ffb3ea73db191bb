# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""All-gathers and reduce-scatters that skip DeepSpeed's wrappers where those have nothing to do, to save host time."""

import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.comm.torch import TorchBackend
from deepspeed.utils.torch import required_torch_version

from .c10d import all_gather_coalesced, group_or_world, is_gloo, reduce_scatter_coalesced
from .engine_log import announce

_REFUSAL = re.compile("does not support|not (yet )?(supported|implemented)", re.IGNORECASE)
# Smaller tensors are copied into one message, since each call of a coalesced launch still has its own latency.
_COALESCED_BYTES_PER_RANK = 256 * 2**10

_coalesces: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


class Collectives:
    """The way in which all-gathers and reduce-scatters travel: here, in one ring through all the ranks of a group.

    Each call runs on the current stream, with no copy, and in one launch if the backend can. It may be given several
    tensors only where ``can_coalesce``.
    """

    def all_gather(self, outputs: list[torch.Tensor], shards: list[torch.Tensor], group: Any) -> None:
        _each(all_gather_coalesced, _all_gather, outputs, shards, group)

    def reduce_scatter(self, outputs: list[torch.Tensor], sources: list[torch.Tensor], group: Any) -> None:
        _each(reduce_scatter_coalesced, _reduce_scatter, outputs, sources, group)


FLAT = Collectives()


def can_coalesce(device: torch.device) -> bool:
    """Before torch 2.8 a coalesced launch would call ``record_stream``."""
    return required_torch_version(min_version=2.8) and _wrappers_are_idle(device, None)


def has_reduce_scatter(group: Any) -> bool:
    """gloo's is an all-reduce, which sends twice as much."""
    return not is_gloo(group)


def least_coalesced_bytes() -> int:
    """The size from which a whole tensor is worth a call of its own in a coalesced launch."""
    return _COALESCED_BYTES_PER_RANK * int(dist.get_world_size())


def _all_gather(output: torch.Tensor, shard: torch.Tensor, group: Any) -> None:
    if _wrappers_are_idle(output.device, group):
        dist.comm.cdb.all_gather_function(output, shard, group=group)
    else:
        dist.all_gather_into_tensor(output, shard, group=group)


def _reduce_scatter(output: torch.Tensor, source: torch.Tensor, group: Any) -> None:
    if _wrappers_are_idle(output.device, group):
        dist.comm.cdb.reduce_scatter_function(output, source, group=group)
    else:
        dist.reduce_scatter_tensor(output, source, group=group)


def _each(
    together: Callable[..., None],
    alone: Callable[..., None],
    outputs: list[torch.Tensor],
    sources: list[torch.Tensor],
    group: Any,
) -> None:
    # gloo's threads store a call's name with no lock. A coalesced gather's is on the heap, and can be freed twice.
    if len(outputs) > 1 and not is_gloo(group) and _backend_coalesces(group_or_world(group), outputs[0]):
        together(outputs, sources, group_or_world(group))
    else:
        for output, source in zip(outputs, sources, strict=True):
            alone(output, source, group)


def _backend_coalesces(group: Any, like: torch.Tensor) -> bool:
    """Only a call tells. A backend that lacks it, as under TORCH_DISTRIBUTED_DEBUG=DETAIL, refuses before it sends."""
    if group not in _coalesces:
        try:
            all_gather_coalesced([like.new_empty(dist.get_world_size(group))], [like.new_zeros(1)], group)
            _coalesces[group] = True
        except RuntimeError as error:
            if not _REFUSAL.search(str(error)):  # the other ranks have made the call, so this rank still owes it
                raise
            announce(f"ZeRO-3 gains less, because it must gather weight by weight ({error})")
            _coalesces[group] = False
    return _coalesces[group]


def _wrappers_are_idle(device: torch.device, group: Any) -> bool:
    """They log, use ROCm's copy engines, and take device tensors through the host for gloo."""
    backend = dist.comm.cdb
    if type(backend) is not TorchBackend or dist.comm.comms_logger.enabled:
        return False
    return not (device.type == "cuda" and (torch.version.hip or is_gloo(group)))
