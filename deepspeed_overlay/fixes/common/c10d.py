# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What the fixes need of torch.distributed, and ``deepspeed.comm`` lacks. A group of None is the default one.

DeepSpeed allows such calls only under ``deepspeed/comm``, so that is where the patch series puts this file.
"""

import os
import weakref
from typing import Any

import torch
from torch.distributed import distributed_c10d

StoreError = torch.distributed.DistError

_is_gloo: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def group_or_world(group: Any = None) -> Any:
    return group or torch.distributed.group.WORLD


def has_real_peers() -> bool:
    """Other backends have no store, or only play the other ranks."""
    if not torch.distributed.is_initialized():
        return False
    return any(name in torch.distributed.get_backend_config() for name in ("nccl", "gloo"))


def is_gloo(group: Any) -> bool:
    if (group := group_or_world(group)) not in _is_gloo:
        _is_gloo[group] = torch.distributed.get_backend(group) == "gloo"
    return _is_gloo[group]


def is_switched_on(variable: str, default: bool = False) -> bool:
    """Reads an environment variable of torch's, as torch does."""
    return os.environ.get(variable, str(default)).lower() in ("1", "y", "yes", "t", "true")


def has_blocking_wait() -> bool:
    return is_switched_on("TORCH_NCCL_BLOCKING_WAIT") or is_switched_on("NCCL_BLOCKING_WAIT")


def blocks_the_host(group: Any, device: torch.device) -> bool:
    """Whether the host may wait in a call with ``async_op=False``. On NCCL, by default, only the stream does."""
    backends = set(torch.distributed.get_backend_config(group).split(","))
    return has_blocking_wait() or device.type != "cuda" or not backends.isdisjoint({"cuda:gloo", "cuda:mpi"})


def size_of(group: Any) -> int:
    """As ``get_world_size``, without its five layers of checks."""
    return int(group_or_world(group).size())


def own_rank() -> int:
    return torch.distributed.get_rank()


def ranks_of(group: Any) -> list[int]:
    return torch.distributed.get_process_group_ranks(group_or_world(group))


def all_gather_objects(own: Any, group: Any) -> list[Any]:
    objects = [None] * size_of(group)
    torch.distributed.all_gather_object(objects, own, group)
    return objects


def all_gather_coalesced(outputs: list[torch.Tensor], shards: list[torch.Tensor], group: Any) -> None:
    """Several gathers in one launch on the current stream, with no copy."""
    options = distributed_c10d.AllgatherOptions()
    options.asyncOp = False
    gather = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced
    _finish(gather(outputs, shards, options))


def reduce_scatter_coalesced(outputs: list[torch.Tensor], sources: list[torch.Tensor], group: Any) -> None:
    """As ``all_gather_coalesced``."""
    options = distributed_c10d.ReduceScatterOptions()
    options.asyncOp = False
    reduce = getattr(group, "reduce_scatter_single_coalesced", None) or group.reduce_scatter_tensor_coalesced
    _finish(reduce(outputs, sources, options))


def pass_on(sent: torch.Tensor, received: torch.Tensor, to_rank: int, from_rank: int, group: Any) -> None:
    """An all-to-all could do this too, but NCCL would then connect every pair of ranks."""
    send = torch.distributed.P2POp(torch.distributed.isend, sent, to_rank, group)
    receive = torch.distributed.P2POp(torch.distributed.irecv, received, from_rank, group)
    for work in torch.distributed.batch_isend_irecv([send, receive]):
        _finish(work)


def _finish(work: Any) -> None:
    if work is not None:
        work.wait()
