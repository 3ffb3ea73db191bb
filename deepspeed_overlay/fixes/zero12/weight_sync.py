# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Sends the updated ZeRO-1/2 weights under the next forward, in the order in which the model lists them.

Note [Weights in flight]
    Until a weight has arrived, its module's stream waits for it before each forward, and it has a class that makes
    the host wait before any other operation on it. A reader that could get past both makes the step wait for all: a
    view of the weights, compiled code, or a subclass of ``Parameter``. That is each rank's own affair: it changes
    no collective. Nothing reveals code that holds a bare pointer, nor the few of torch's calls that ignore the class.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from torch.utils.weak import WeakIdKeyDictionary

from ..common import torch_private
from ..common.packing import RANKS_OF_A_NODE
from ..common.streams import Event, Stream, current_stream, labelled, record_event
from ..common.wait_clock import Cause, waits_for
from ..guards.backward_hooks import discount_hooks
from ..guards.operations import TemporaryClass, make_plain, operands_touched

_CHUNK_BYTES = 128 * 2**20  # a module waits for the whole of its chunk
_BROADCAST_BYTES_PER_RANK = 8 * 2**20  # from which a broadcast is worth its latency across nodes


@dataclass
class _Chunk:
    """A range of a flat group of weights that one collective sends."""

    group: int
    start: int
    end: int
    owner: int | None  # None for a whole group in one all-gather
    params: list[Any]


@dataclass
class _Arrival:
    """The event at which a weight's new values are here, and the streams that have waited for it."""

    event: Event
    readers: set[Stream] = field(default_factory=set)

    @labelled("wait_for_weights")
    @waits_for(Cause.WEIGHTS)
    def wait(self) -> None:
        if (stream := current_stream()) not in self.readers:
            stream.wait_event(self.event)
            self.readers.add(stream)


_arrivals: Any = WeakIdKeyDictionary()  # by weight. An attribute would be pickled with it.


class _InFlight(TemporaryClass):
    """The class of a weight whose new values may not have arrived. A use of it waits for them."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for param in operands_touched(func, args, kwargs):
            if type(param) is _InFlight and current_stream() not in _arrivals[param].readers:
                _arrivals[param].event.synchronize()  # it may make a view, which any stream can then read
                make_plain(param)
        with torch_private.without_subclasses():
            return func(*args, **(kwargs or {}))


class WeightSync:
    """The collectives that spread one optimizer's updated weights, on a stream of their own."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        self._model = model
        self._optimizer = optimizer
        self._stream = optimizer.reduction_stream
        positions = {id(param): index for index, param in enumerate(model.parameters())}
        chunks = [chunk for group in range(len(optimizer.bit16_groups_flat)) for chunk in _chunks(optimizer, group)]
        self._chunks = sorted(
            chunks, key=lambda chunk: min((positions.get(id(p), 0) for p in chunk.params), default=0)
        )
        self._own_views = self._views()
        self._last: Event | None = None
        self._arrivals: dict[int, tuple[Any, _Arrival]] = {}
        self._handles: list[Any] = []

    def send(self) -> None:
        """Call in place of the all-gather that ends a step, and ``guard`` once the step has returned."""
        self._stream.wait_stream(current_stream())
        with get_accelerator().stream(self._stream):
            for chunk in self._chunks:
                self._send(chunk)
                self._last = record_event(self._stream)
                arrival = _Arrival(self._last)
                self._arrivals.update((id(param), (param, arrival)) for param in chunk.params)  # its last chunk

    def guard(self) -> None:
        """See Note [Weights in flight]."""
        if self._last is None:
            return
        views = self._views()
        self._own_views = list(map(min, self._own_views, views))
        plain = all(type(param) is torch.nn.Parameter for param, _ in self._arrivals.values())
        scripted = any(isinstance(module, torch.jit.ScriptModule) for module in self._model.modules())
        if views != self._own_views or not plain or scripted or torch_private.compiler_in_use():
            self.finish()
            return
        for param, arrival in self._arrivals.values():
            _arrivals[param], param.__class__ = arrival, _InFlight
        owners = [module for module in self._model.modules() if list(module.parameters(recurse=False))]
        self._handles = [module.register_forward_pre_hook(_before_forward, prepend=True) for module in owners]
        discount_hooks(len(owners))

    @waits_for(Cause.WEIGHTS)
    def finish(self) -> None:
        """Wait for all, on the host, since any stream may read them from now on."""
        if self._last is not None:
            self._last.synchronize()
            self._last = None
            while self._arrivals:
                _, (param, _) = self._arrivals.popitem()
                if _arrivals.pop(param, None) is not None:
                    make_plain(param)
            while self._handles:
                self._handles.pop().remove()

    def _send(self, chunk: _Chunk) -> None:
        flat = self._optimizer.bit16_groups_flat[chunk.group]
        group = self._optimizer.real_dp_process_group[chunk.group]
        flat.record_stream(self._stream)  # the engine may be deleted meanwhile
        if chunk.owner is None:
            own = self._optimizer.parallel_partitioned_bit16_groups[chunk.group][dist.get_rank(group)]
            dist.all_gather_into_tensor(flat, own, group)
        else:
            dist.broadcast(flat[chunk.start : chunk.end], dist.get_global_rank(group, chunk.owner), group)

    def _views(self) -> list[int]:
        return list(map(torch_private.count_views, self._optimizer.bit16_groups_flat))


@torch.compiler.disable
def _before_forward(module: Any, _: Any) -> None:
    for param in module.parameters(recurse=False):
        if type(param) is _InFlight:
            _arrivals[param].wait()


def _chunks(optimizer: Any, group: int) -> Iterator[_Chunk]:
    """Equal parts of each rank's partition, with the weights that lie in them."""
    flat, ranks = optimizer.bit16_groups_flat[group], dist.get_world_size(optimizer.real_dp_process_group[group])
    params, share = optimizer.bit16_groups[group], flat.nbytes // ranks
    least = max(_CHUNK_BYTES // 4, _BROADCAST_BYTES_PER_RANK * (ranks - RANKS_OF_A_NODE))
    if share < least:
        yield from [_Chunk(group, 0, flat.numel(), None, list(params))] * (ranks > 1)
        return
    parts, size = max(1, share // max(least, _CHUNK_BYTES)), flat.numel() // ranks
    spans = [(param.storage_offset() - flat.storage_offset(), param) for param in params]
    for owner in range(ranks):
        cuts = [owner * size + size * part // parts // 64 * 64 for part in range(parts)] + [(owner + 1) * size]
        for start, end in itertools.pairwise(cuts):
            inside = [param for offset, param in spans if offset < end and start < offset + param.numel()]
            yield _Chunk(group, start, end, owner, inside)
