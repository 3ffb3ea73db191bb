# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Notices a write to the shard of a ZeRO-3 weight that stays gathered between passes, or that hpZ has copied.

A write through ``.data`` or a flat buffer leaves no trace but the numbers, so the shards are compared with snapshots.
The gathered copy can't serve as one: a script may edit that too, and stock keeps such an edit until the step. A
cached copy can, since stock would have dropped it.
"""

from collections.abc import Iterable, Sequence

import torch
from deepspeed import comm as dist

from ..common.packing import Fit, pack
from ..common.sharded_params import gather_dtype, is_gathered
from ..common.torch_private import version_of
from ..common.upstream_types import Zero3Param

_SNAPSHOT_BYTES = 32 * 2**20  # comparing one takes as much again

_Copy = tuple[Zero3Param, torch.Tensor]  # a weight, and a gathered copy of it


class _Snapshot:
    """The versions and the bytes of some shards."""

    def __init__(self, params: list[Zero3Param]) -> None:
        self.params = params
        # A write may leave this rank's numbers as they are and change another's. All ranks should notice it.
        self._versions = [version_of(param.ds_tensor) for param in params]
        self._bytes = self._read()

    def changed(self) -> list[Zero3Param]:
        now, versions = self._read().to(self._bytes.device), [version_of(param.ds_tensor) for param in self.params]
        if versions == self._versions and torch.equal(now, self._bytes):
            return []
        sizes = [param.ds_tensor.nbytes for param in self.params]
        pairs = zip(now.split(sizes), self._bytes.split(sizes), versions, self._versions, strict=True)
        same = [new_version == old_version and torch.equal(new, old) for new, old, new_version, old_version in pairs]
        return [param for param, is_same in zip(self.params, same, strict=True) if not is_same]

    def _read(self) -> torch.Tensor:
        return torch.cat([param.ds_tensor for param in self.params]).view(torch.uint8)


class Checksums:
    """Checksums of the shards whose weights hpZ copies. Those are too large for snapshots."""

    def __init__(self, params: Iterable[Zero3Param]) -> None:
        copied = [param for param in params if param.ds_zero_param_process_group is not None]
        self._sums = _checksums(copied)

    def __bool__(self) -> bool:
        return bool(self._sums)

    def changed(self, params: Iterable[Zero3Param]) -> list[Zero3Param]:
        """Those of ``params`` whose shards have been written since they were last asked about."""
        copied = [param for param in params if getattr(param, "ds_id", None) in self._sums] if self else []
        before, self._sums = self._sums, self._sums | _checksums(copied)
        return [param for param in copied if before[param.ds_id] != self._sums[param.ds_id]]


def _checksums(params: list[Zero3Param]) -> dict[int, int]:
    sums = torch.stack([_checksum(param.ds_tensor).to(param.device) for param in params]).tolist() if params else []
    return {param.ds_id: checksum for param, checksum in zip(params, sums, strict=True)}


def _checksum(shard: torch.Tensor) -> torch.Tensor:
    """The sum of the numbers misses small changes, and the sum of their bits misses changes of sign that cancel."""
    return _bits(shard).sum(dtype=torch.int64) + _bits(shard.sum(dtype=torch.float32))


class ShardWatch:
    """The snapshots of the shards whose gathered weights outlast a pass."""

    def __init__(self) -> None:
        self._snapshots: list[_Snapshot] = []
        self._watched: set[int] = set()

    def watches_any(self, params: Iterable[Zero3Param]) -> bool:
        return bool(self._watched) and any(getattr(param, "ds_id", None) in self._watched for param in params)

    def watch(self, params: Iterable[Zero3Param]) -> None:
        """Those of ``params`` that aren't watched yet have just been gathered."""
        new = {param.ds_id: param for param in params if param.ds_id not in self._watched}
        self._watched.update(new)
        self._snapshots += map(_Snapshot, pack(new.values(), lambda param: _fit(param, _SNAPSHOT_BYTES)))

    def changed(self) -> list[Zero3Param]:
        """The gathered weights whose shards have been written. The others must be given to ``watch`` again."""
        changed: list[Zero3Param] = []
        intact = []
        for snapshot in self._snapshots:
            gathered = list(map(is_gathered, snapshot.params))
            written = snapshot.changed() if any(gathered) else []
            changed += filter(is_gathered, written)
            if all(gathered) and not written:
                intact.append(snapshot)
            else:
                self._watched.difference_update(param.ds_id for param in snapshot.params)
        self._snapshots = intact
        return changed

    def clear(self) -> None:
        self._snapshots, self._watched = [], set()


def differ_from_their_shards(copies: Sequence[_Copy], most_bytes: int) -> list[Zero3Param]:
    """The weights whose gathered copies differ from their shards. A write to either may leave no other trace.

    Shards of up to ``most_bytes`` in all are compared at once, in three times that memory, to spare the host.
    """
    buckets = pack(copies, lambda copy: _fit(copy[0], most_bytes))
    verdicts = torch.stack(list(map(_differ, buckets))).tolist() if buckets else []
    suspects = [copy for bucket, differs in zip(buckets, verdicts, strict=True) if differs for copy in bucket]
    return differ_from_their_shards(suspects, 0) if most_bytes else [param for param, _ in suspects]


def _fit(param: Zero3Param, most_bytes: int) -> Fit:
    """The shards of a bucket can be concatenated."""
    shard = param.ds_tensor
    return (shard.dtype, shard.device), shard.nbytes, most_bytes


def _differ(copies: Sequence[_Copy]) -> torch.Tensor:
    owns, shards = [], []
    for param, copy in copies:
        shard, numel = param.ds_tensor, param.ds_tensor.numel()
        start = numel * dist.get_rank(param.ds_process_group)
        owns.append(own := copy.view(-1)[start : start + numel])
        if param.ds_numel != param.ds_numel_aligned:
            shard = shard[: own.numel()]
        if (dtype := gather_dtype(param)) is not shard.dtype or shard.device != own.device:
            shard = shard.to(own.device, dtype, non_blocking=True).to(own.dtype)
        shards.append(shard)
    return (_bits(_joined(owns)) != _bits(_joined(shards))).any()


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """NaN differs from itself."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size(), torch.int64))
