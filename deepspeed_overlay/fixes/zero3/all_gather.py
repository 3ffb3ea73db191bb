# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gathers ZeRO-3 weights on a side stream, into memory that comes back without ``record_stream``.

Note [Home stream]
    A gathered weight is allocated on the stream that computes, its home, and not on the gather stream. Dropping it
    is then ordered after its last use by that stream's own order, and activations, gradients and the next weight
    can reuse it at once. In return the gather stream waits for an event on the home stream before it writes. That
    event follows the release of whatever held the memory before, and any write to the shards. It precedes the
    current module's kernels, so the gather runs under them.

Note [Other readers]
    The home stream's order doesn't cover a gather that it never waited for, nor a module that ran on another stream.
    The home stream waits for those when the storage is freed. That can be long after the release, because autograd may
    have saved a view.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from deepspeed.accelerator import get_accelerator

from ..common.c10d import size_of
from ..common.collectives import FLAT, Collectives, can_coalesce, least_coalesced_bytes
from ..common.packing import RANKS_OF_A_NODE, Fit, pack, padding_to_align
from ..common.sharded_params import gather_dtype
from ..common.streams import Event, Stream, communication_stream, labelled, record_event, switched_to
from ..common.torch_private import OutOfMemoryError
from ..common.upstream_types import Zero3Param
from ..common.wait_clock import Cause, waits_for


class GatherEvent:
    """The event at which the weights of one launch are filled, and the streams that have waited for it."""

    def __init__(self, outputs: Sequence[torch.Tensor], home: Stream, filled: Event) -> None:
        self._filled = filled
        self._readers: list[Stream] = []  # a stream is slow to hash
        for output in () if filled is None else outputs:
            weakref.finalize(output.untyped_storage(), _order_reuse, home, filled, self._readers).atexit = False

    def wait(self, stream: Stream) -> None:
        """Orders ``stream`` after the gather. Every stream that reads one of the weights calls this first."""
        if self._filled is not None and stream not in self._readers:
            self._add_reader(stream)

    @labelled("wait_for_gather")
    @waits_for(Cause.WEIGHTS)
    def _add_reader(self, stream: Stream) -> None:
        stream.wait_event(self._filled)
        self._readers.append(stream)


def _order_reuse(home: Stream, filled: Event, readers: list[Stream]) -> None:
    """See Note [Other readers]."""
    if not readers:
        home.wait_event(filled)
    for reader in readers:
        if reader != home:
            home.wait_stream(reader)


class _Source(NamedTuple):
    """A shard to be sent, and the way in which it travels."""

    param: Zero3Param
    shard: torch.Tensor
    group: Any
    dtype: torch.dtype  # in which it is sent
    is_coalesced: bool  # else it is copied into a message
    nbytes: int  # of the gathered weight


class AllGatherer:
    """The gather stream of one engine."""

    def __init__(self, message_bytes: int, launch_bytes: int = 0, collectives: Collectives = FLAT) -> None:
        """A launch either copies small weights into one message, or coalesces a call for each large weight.

        A message holds up to ``message_bytes``. Coalescing costs no memory, so it may take ``launch_bytes``. Across
        nodes each coalesced call would pay the ring's latency, so there all of a launch is copied into one message.
        """
        self.stream = None if get_accelerator().is_synchronized_device() else communication_stream()
        self._device = torch.device(get_accelerator().current_device_name())
        self._collectives = collectives
        spans_nodes = size_of(None) > RANKS_OF_A_NODE
        self.coalesces = can_coalesce(self._device) and not spans_nodes
        self._launch_bytes = max(message_bytes, launch_bytes)
        self._message_bytes = self._launch_bytes if spans_nodes else message_bytes
        self._least_coalesced_bytes = least_coalesced_bytes()

    def start(
        self, params: Sequence[Zero3Param], home: Stream, secondary: Collection[int] = ()
    ) -> Iterator[tuple[Zero3Param, torch.Tensor, GatherEvent]]:
        """Gathers ``params``, which every rank gives in the same order. ``home`` is the current stream.

        The weights whose ids are in ``secondary`` come from hpZ's secondary shards.
        """
        launches = pack([self._source(param, param.ds_id in secondary) for param in params], self._fit)
        memory = self._allocate(launches)
        if self.stream is not None:
            self.stream.wait_stream(home)  # Note [Home stream]
        for sources, outputs in zip(launches, memory, strict=True):
            with switched_to(self.stream):
                _all_gather(self._collectives, sources, outputs)
            event = GatherEvent(outputs, home, None if self.stream is None else record_event(self.stream))
            for source, output in zip(sources, outputs, strict=True):
                param = source.param
                unpadded = output if param.ds_numel == param.ds_numel_aligned else output[: param.ds_numel]
                yield param, unpadded.view(size=param.ds_shape), event

    def _source(self, param: Zero3Param, is_secondary: bool) -> _Source:
        shard, group = param.ds_tensor, param.ds_process_group
        own_dtype, dtype = shard.dtype, gather_dtype(param)
        if is_secondary:
            assert param.ds_secondary_tensor is not None
            shard, group = param.ds_secondary_tensor, param.ds_zero_param_process_group
        nbytes = param.ds_numel * own_dtype.itemsize
        # Only a weight that is sent as it is. The backends know no complex numbers, which torch has to convert.
        is_coalesced = nbytes >= self._least_coalesced_bytes and dtype is own_dtype and not dtype.is_complex
        return _Source(param, shard, group, dtype, is_coalesced and self.coalesces, nbytes)

    def _fit(self, source: _Source) -> Fit:
        capacity = self._launch_bytes if source.is_coalesced else self._message_bytes
        goes_alone = source.nbytes >= capacity
        return (source.group, source.dtype, source.is_coalesced, goes_alone), source.nbytes, capacity

    def _allocate(self, launches: list[list[_Source]]) -> list[list[torch.Tensor]]:
        if torch.is_inference_mode_enabled():  # a weight may stay for training, which can't save such a tensor
            with torch.inference_mode(False):
                return self._allocate(launches)
        return [
            [torch.empty(s.param.ds_numel_aligned, dtype=s.param.ds_tensor.dtype, device=self._device) for s in launch]
            for launch in launches
        ]


@waits_for(Cause.WEIGHTS)
def _all_gather(collectives: Collectives, sources: list[_Source], outputs: list[torch.Tensor]) -> None:
    """One launch on the current stream, which also owns the temporaries.

    The call is a blocking one, which holds up the stream and not the host. Before torch 2.8 an asynchronous one would
    make NCCL call ``record_stream`` on the output.
    """
    group, dtype, device = sources[0].group, sources[0].dtype, outputs[0].device
    shards = [source.shard for source in sources]
    if any([shard.device != device or shard.dtype is not dtype for shard in shards]):
        shards = [shard.to(device, dtype, non_blocking=True) for shard in shards]
    if sources[0].is_coalesced or (len(shards) == 1 and outputs[0].dtype is dtype):
        collectives.all_gather(outputs, shards, group)
        return
    sizes, ranks = [shard.numel() for shard in shards], size_of(group)
    if padding := padding_to_align(sum(sizes), dtype.itemsize):
        sizes, shards = [*sizes, padding], [*shards, shards[0].new_zeros(padding)]
        outputs = [*outputs, shards[0].new_empty(ranks * padding)]
    message = torch.empty(ranks, sum(sizes), dtype=dtype, device=device)
    collectives.all_gather([message.view(-1)], [torch.cat(shards)], group)
    blocks = [output.view(ranks, size) for output, size in zip(outputs, sizes, strict=True)]
    if all(sizes) and all([block.dtype is dtype for block in blocks]):
        with contextlib.suppress(OutOfMemoryError):  # the collective is launched, and an error would launch it again
            torch.split_with_sizes_copy(message, sizes, dim=1, out=blocks)  # one kernel, with a table on the device
            return
    for block, columns in zip(blocks, message.split_with_sizes(sizes, dim=1), strict=True):
        block.copy_(columns)
