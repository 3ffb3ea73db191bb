# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gathers ZeRO-3 weights on a side stream, into memory that comes back without ``record_stream``.

Note [Home stream]
    A gathered weight is allocated on the stream that computes, its home, and not on the gather stream. Dropping it
    is then ordered after its last use by that stream's own order, and activations, gradients and the next weight
    can reuse it at once. In return the gather stream waits for an event on the home stream before it writes. That
    event follows the release of whatever held the memory before, and any write to the shards. It precedes the
    current module's kernels, so the gather runs under them.

Note [Hand-back]
    The home stream's order doesn't cover a gather that it never waited for, nor a module that ran on another stream.
    The home stream waits for those when the storage dies. That can be long after the release, because autograd may
    have saved a view.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero import partition_parameters

from ..common.c10d import size_of
from ..common.streams import Event, Stream, communication_stream, labelled, record_event, switched_to
from ..common.torch_private import OutOfMemoryError
from ..common.wait_clock import Cause, waits_for
from .collectives import all_gather, all_gather_each, can_coalesce

# Smaller weights are copied into one message, since each gather of a coalesced launch still has its own latency.
_COALESCED_BYTES_PER_RANK = 256 * 2**10


class GatheredWeight:
    """The event after which a gathered weight is filled, and the streams that read it. Those of a launch share one."""

    def __init__(self, tensors: Sequence[torch.Tensor], home: Stream, filled: Event) -> None:
        self._filled = filled
        self._readers: list[Stream] = []  # a stream is slow to hash
        for tensor in () if filled is None else tensors:
            weakref.finalize(tensor.untyped_storage(), _hand_back, home, filled, self._readers).atexit = False

    def wait(self, stream: Stream) -> None:
        """Order ``stream`` after the gather. Every stream that reads the weight calls this first."""
        if self._filled is not None and stream not in self._readers:
            self._add_reader(stream)

    @labelled("wait_for_gather")
    @waits_for(Cause.WEIGHTS)
    def _add_reader(self, stream: Stream) -> None:
        stream.wait_event(self._filled)
        self._readers.append(stream)


def _hand_back(home: Stream, filled: Event, readers: list[Stream]) -> None:
    """See Note [Hand-back]."""
    if not readers:
        home.wait_event(filled)
    for reader in readers:
        if reader != home:
            home.wait_stream(reader)


@dataclass(slots=True)
class _Batch:
    """The weights of one launch."""

    group: Any
    wire_dtype: torch.dtype
    coalesced: bool
    params: list[Any]
    shards: list[torch.Tensor]
    nbytes: int = 0


class WeightGatherer:
    """Owns the gather stream."""

    def __init__(self, batch_bytes: int, launch_bytes: int = 0) -> None:
        """A copied message is full at ``batch_bytes``. A coalesced one costs no memory, and fills ``launch_bytes``."""
        self.stream = None if get_accelerator().is_synchronized_device() else communication_stream()
        self._device = torch.device(get_accelerator().current_device_name())
        self._batch_bytes = batch_bytes
        self._launch_bytes = max(batch_bytes, launch_bytes)
        self._coalesced_bytes = _COALESCED_BYTES_PER_RANK * dist.get_world_size()
        self.coalesces = can_coalesce(self._device)

    def start(
        self, params: Sequence[Any], home: Stream, cut: Collection[int] = ()
    ) -> Iterator[tuple[Any, torch.Tensor, GatheredWeight]]:
        """Start to gather ``params``, which every rank gives in the same order. ``home`` is the current stream.

        Those whose ids are in ``cut`` come from hpZ's secondary shards, which last from first use to the next step.
        """
        batches = self._batches(params, cut)
        memory = self._allocate(batches)
        if self.stream is not None:
            self.stream.wait_stream(home)  # Note [Home stream]
        for batch, outputs in zip(batches, memory, strict=True):
            with switched_to(self.stream):
                _all_gather(batch, outputs)
            copy = GatheredWeight(outputs, home, None if self.stream is None else record_event(self.stream))
            for param, output in zip(batch.params, outputs, strict=True):
                unpadded = output if param.ds_numel == param.ds_numel_aligned else output[: param.ds_numel]
                yield param, unpadded.view(size=param.ds_shape), copy

    def _allocate(self, batches: Sequence[_Batch]) -> list[list[torch.Tensor]]:
        if torch.is_inference_mode_enabled():  # a weight may stay for training, which can't save such a tensor
            with torch.inference_mode(False):
                return self._allocate(batches)
        return [
            [torch.empty(p.ds_numel_aligned, dtype=p.ds_tensor.dtype, device=self._device) for p in batch.params]
            for batch in batches
        ]

    def _batches(self, params: Sequence[Any], cut: Collection[int]) -> list[_Batch]:
        """Large weights alone and small ones together, in the order in which they are first needed."""
        batches: list[_Batch] = []
        filling: dict[tuple[Any, torch.dtype, bool], _Batch] = {}
        for param in params:
            (shard, group), dtype, wire_dtype = _source(param, cut), param.ds_tensor.dtype, _wire_dtype(param)
            nbytes = param.ds_numel * dtype.itemsize
            # Only a weight that travels as it is. The backends know no complex numbers, which torch has to convert.
            coalesced = nbytes >= self._coalesced_bytes and wire_dtype is dtype and not dtype.is_complex
            coalesced &= self.coalesces
            full, kind = self._launch_bytes if coalesced else self._batch_bytes, (group, wire_dtype, coalesced)
            if nbytes >= full or (batch := filling.pop(kind, None)) is None:
                batches.append(batch := _Batch(*kind, [], []))
            batch.params.append(param)
            batch.shards.append(shard)
            batch.nbytes += nbytes
            if batch.nbytes < full:
                filling[kind] = batch
        return batches


def travels_as_it_is(param: Any) -> bool:
    """Under autocast it may be rounded on the way."""
    return _wire_dtype(param) is param.ds_tensor.dtype


def gathered_bytes(param: Any) -> int:
    return int(param.ds_numel * param.ds_tensor.element_size())


def _source(param: Any, cut: Collection[int]) -> tuple[torch.Tensor, Any]:
    """The shard to send, and its group."""
    if param.ds_id in cut:
        return param.ds_secondary_tensor, param.ds_zero_param_process_group
    return param.ds_tensor, param.ds_process_group


def _wire_dtype(param: Any) -> Any:
    return partition_parameters.get_allgather_dtype(param, param.ds_tensor)


@waits_for(Cause.WEIGHTS)
def _all_gather(batch: _Batch, outputs: list[torch.Tensor]) -> None:
    """One collective on the current stream, which also owns the temporaries.

    The call is a blocking one, which holds up the stream and not the host. Before torch 2.8 an asynchronous one would
    make NCCL call ``record_stream`` on the output.
    """
    group, wire_dtype, shards, device = batch.group, batch.wire_dtype, batch.shards, outputs[0].device
    if any(shard.device != device or shard.dtype != wire_dtype for shard in shards):
        shards = [shard.to(device, wire_dtype, non_blocking=True) for shard in shards]
    if len(shards) == 1 and outputs[0].dtype == wire_dtype:
        all_gather(outputs[0], shards[0], group)
        return
    if batch.coalesced:
        all_gather_each(outputs, shards, group)
        return
    sizes = [shard.numel() for shard in shards]
    ranks = size_of(group)
    staging = torch.empty(ranks, sum(sizes), dtype=wire_dtype, device=device)
    all_gather(staging.view(-1), torch.cat(shards), group)
    blocks = [output.view(ranks, size) for output, size in zip(outputs, sizes, strict=True)]
    if all(block.dtype == wire_dtype and block.numel() for block in blocks):
        with contextlib.suppress(OutOfMemoryError):  # the call has left, and raising would make it an owed one
            torch.split_with_sizes_copy(staging, sizes, dim=1, out=blocks)  # one kernel, with a table on the device
            return
    for block, columns in zip(blocks, staging.split_with_sizes(sizes, dim=1), strict=True):
        block.copy_(columns)
