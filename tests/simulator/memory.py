"""Who touched which bytes, and the caching allocator's contract.

Freed memory may be reused at once by any allocation on the stream that allocated it. So a new block inherits, as its
history, that stream's last operation and every access to its freed blocks that `record_stream` didn't cover.
"""

import itertools
import math
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .timeline import Operation, Stream

MOST_RUNS = 256  # a view with more gaps than this counts as touching its whole span


class Access(NamedTuple):
    start: int
    end: int
    writes: bool
    operation: Operation
    inherited: bool = False  # made to the memory's previous tenant


@dataclass(eq=False)
class Block:
    nbytes: int
    home: Stream
    accesses: list = field(default_factory=list)
    recorded: set = field(default_factory=set)


class Race(NamedTuple):
    earlier: Access
    later: Access

    def __str__(self):
        first = "write" if self.earlier.writes else "read"
        if self.earlier.inherited:
            first = "use, before the memory was freed and reused,"
        return (
            f"bytes {self.later.start} to {self.later.end}: nothing orders the "
            f"{'write' if self.later.writes else 'read'} by\n    {self.later.operation}\n"
            f"  after the {first} by\n    {self.earlier.operation}"
        )


def byte_runs(tensor):
    size = tensor.element_size()
    if tensor.is_contiguous():
        start = tensor.storage_offset() * size
        return [(start, start + tensor.numel() * size)]
    dimensions = sorted((stride, length) for stride, length in zip(tensor.stride(), tensor.shape, strict=True))
    run, gaps = 1, []
    for stride, length in dimensions:
        if stride <= run and not gaps:
            run += stride * (length - 1)
        elif length > 1:
            gaps.append(range(0, stride * length, stride))
    if math.prod(map(len, gaps)) > MOST_RUNS:
        run, gaps = run + sum(gap[-1] for gap in gaps), []
    starts = (tensor.storage_offset() + sum(offsets) for offsets in itertools.product(*gaps))
    return [(start * size, (start + run) * size) for start in starts]


class Memory:
    def __init__(self, timeline):
        self.races = []
        self.capacity = math.inf
        self.allocated_bytes = self.allocated_peak_bytes = 0
        self.peak_bytes = 0  # of active memory: allocated, or freed and waiting on a recorded stream
        self.retries = 0
        self._timeline = timeline
        self._blocks = {}
        self._leftovers = defaultdict(dict)  # home -> stream -> its last access to memory since freed
        self._deferred = []  # (bytes, clock) of blocks freed after record_stream
        self._watchers = {}

    def knows(self, tensor):
        return tensor.untyped_storage()._cdata in self._blocks

    def block(self, tensor):
        """A tensor from before the simulation has no history, and isn't counted."""
        storage = tensor.untyped_storage()
        key = storage._cdata
        block = self._blocks.get(key)
        if block is None:
            block = self._blocks[key] = Block(0, self._timeline.default)
            self._watchers[key] = weakref.ref(storage, lambda _: self._free(key))
        return block

    def allocate(self, tensor, stream):
        nbytes = tensor.untyped_storage().nbytes()
        self._make_room(nbytes)
        block = self.block(tensor)
        block.nbytes, block.home = nbytes, stream
        previous = [stream.last, *self._leftovers[stream].values()]
        block.accesses = [Access(0, nbytes, True, operation, True) for operation in previous if operation]
        self.allocated_bytes += nbytes
        self.allocated_peak_bytes = max(self.allocated_peak_bytes, self.allocated_bytes)
        self.peak_bytes = max(self.peak_bytes, self._active_bytes())
        return block

    def access(self, tensor, writes, operation, block):
        if tensor.numel() == 0:
            return
        host, clock = self._timeline.host, operation.clock
        for start, end in byte_runs(tensor):
            access = Access(start, end, writes, operation)
            remembered = [access]
            for old in block.accesses:  # the simulator's hottest loop, so done_by() is written out
                old_start, old_end, old_writes, earlier, _ = old
                if host.get(earlier.stream, 0) >= earlier.tick:
                    continue
                if clock.get(earlier.stream, 0) < earlier.tick:
                    if (writes or old_writes) and start < old_end and old_start < end:
                        self.races.append(Race(old, access))
                elif start <= old_start and old_end <= end and (writes or not old_writes):
                    continue
                remembered.append(old)
            block.accesses = remembered

    def close(self):
        self._watchers.clear()

    def _free(self, key):
        block = self._blocks.pop(key)
        self._watchers.pop(key, None)
        self.allocated_bytes -= block.nbytes
        # The allocator puts an event on each recorded stream now, and withholds the block until they have passed.
        fences = [stream.clock for stream in block.recorded - {block.home}]
        if fences:
            self._deferred.append((block.nbytes, fences))
        leftovers = self._leftovers[block.home]
        for access in block.accesses:
            operation = access.operation
            known = leftovers.get(operation.stream)
            if known is not None and not known.done_by(operation.clock):
                continue
            if not fences or not any(map(operation.done_by, fences)):
                leftovers[operation.stream] = operation

    def _active_bytes(self):
        if not self._deferred:
            return self.allocated_bytes
        self._deferred = [entry for entry in self._deferred if not all(map(self._timeline.query, entry[1]))]
        return self.allocated_bytes + sum(nbytes for nbytes, _ in self._deferred)

    def _make_room(self, nbytes):
        if self._active_bytes() + nbytes <= self.capacity:
            return
        self.retries += 1
        for _, fences in self._deferred:
            for clock in fences:
                self._timeline.host_waits(clock)
        if self._active_bytes() + nbytes > self.capacity:
            raise torch.OutOfMemoryError(f"simulated device: no room for {nbytes} bytes")
