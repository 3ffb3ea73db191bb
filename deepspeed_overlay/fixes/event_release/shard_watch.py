# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Notices a write to the shard of a ZeRO-3 weight that stays gathered between passes, or that hpZ has copied.

A write through ``.data`` or a flat buffer leaves no trace but the numbers, so the shards are compared with snapshots.
The gathered copy can't serve as one: a script may edit that too, and stock keeps such an edit until the step. A
parked copy can, since stock would have dropped it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from deepspeed import comm as dist
from deepspeed.runtime.zero import partition_parameters

from ..common.torch_private import version_of
from .gather import travels_as_it_is
from .weight_states import is_gathered, unpark

_SNAPSHOT_BYTES = 32 * 2**20  # comparing one takes as much again

_Item = TypeVar("_Item")


class _Snapshot:
    """The versions and the bytes of some shards."""

    def __init__(self, params: list[Any]) -> None:
        self.params = params
        # A write may leave this rank's numbers as they are and change another's. All ranks should notice it.
        self._versions = [version_of(param.ds_tensor) for param in params]
        self._bytes = self._read()

    def changed(self) -> list[Any]:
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

    def __init__(self, params: Iterable[Any]) -> None:
        copied = [param for param in params if param.ds_zero_param_process_group is not None]
        self._sums = _checksums(copied)

    def __bool__(self) -> bool:
        return bool(self._sums)

    def changed(self, params: Iterable[Any]) -> list[Any]:
        """Those of ``params`` whose shards have been written since they were last asked about."""
        copied = [param for param in params if getattr(param, "ds_id", None) in self._sums] if self else []
        before, self._sums = self._sums, self._sums | _checksums(copied)
        return [param for param in copied if before[param.ds_id] != self._sums[param.ds_id]]


def _checksums(params: list[Any]) -> dict[int, int]:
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

    def watches_any(self, params: Iterable[Any]) -> bool:
        return bool(self._watched) and any(getattr(param, "ds_id", None) in self._watched for param in params)

    def watch(self, params: Iterable[Any]) -> None:
        """Those of ``params`` that aren't watched yet have just been gathered."""
        new = {param.ds_id: param for param in params if param.ds_id not in self._watched}
        self._watched.update(new)
        self._snapshots += map(_Snapshot, _in_lots(new.values(), lambda param: param, _SNAPSHOT_BYTES))

    def changed(self) -> list[Any]:
        """The gathered weights whose shards have been written. The others must be given to ``watch`` again."""
        changed: list[Any] = []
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


def differ_from_their_shards(parked: Sequence[tuple[Any, torch.Tensor]], lot_bytes: int) -> list[Any]:
    """Of weights and their gathered copies. A write to either may leave no trace but the numbers.

    Shards of up to ``lot_bytes`` in all are compared at once, in three times that memory, to spare the host.
    """
    lots = _in_lots(parked, lambda pair: pair[0], lot_bytes)
    verdicts = torch.stack([_differ(lot) for lot in lots]).tolist() if lots else []
    suspects = [pair for lot, verdict in zip(lots, verdicts, strict=True) if verdict for pair in lot]
    return differ_from_their_shards(suspects, 0) if lot_bytes else [param for param, _ in suspects]


def _in_lots(items: Iterable[_Item], param_of: Callable[[_Item], Any], most_bytes: int) -> list[list[_Item]]:
    """The shards of a lot can be joined. One of ``most_bytes`` or more is alone."""
    kinds: dict[tuple[torch.dtype, torch.device], list[list[_Item]]] = defaultdict(list)
    room: dict[tuple[torch.dtype, torch.device], int] = defaultdict(int)
    for item in items:
        shard = param_of(item).ds_tensor
        kind, nbytes = (shard.dtype, shard.device), shard.nbytes
        if nbytes >= room[kind]:
            kinds[kind].append([])
            room[kind] = most_bytes
        kinds[kind][-1].append(item)
        room[kind] -= nbytes
    return [lot for lots in kinds.values() for lot in lots]


def _differ(lot: Sequence[tuple[Any, torch.Tensor]]) -> torch.Tensor:
    owns, shards = [], []
    for param, copy in lot:
        shard, numel = param.ds_tensor, param.ds_tensor.numel()
        start = numel * dist.get_rank(param.ds_process_group)
        owns.append(own := copy.view(-1)[start : start + numel])
        if param.ds_numel != param.ds_numel_aligned:
            shard = shard[: own.numel()]
        if not travels_as_it_is(param) or shard.device != own.device:
            wire_dtype = partition_parameters.get_allgather_dtype(param, shard)
            shard = shard.to(own.device, wire_dtype, non_blocking=True).to(own.dtype)
        shards.append(shard)
    return (_bits(_joined(owns)) != _bits(_joined(shards))).any()


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """NaN differs from itself."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size(), torch.int64))


def note_shard_write(param: Any) -> None:
    """For a call that every rank makes, whatever it does to this rank's numbers."""
    torch.autograd.graph.increment_version(param.ds_tensor)
    unpark([param])
