# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The state of each ZeRO-3 weight on this rank. Only this module changes it.

Note [Private copies]
    To DeepSpeed, a prefetched or cached weight is ``NOT_AVAILABLE`` until a module claims it. So a script finds what
    it would find on stock. Other code that wants the weight meanwhile, such as ``GatheredParameters``, gathers its own
    copy and never meets one in flight. Partitioning that copy may change the shard, so it discards ours.
"""

import enum
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from deepspeed.runtime.zero.partition_parameters import free_param

from ..common import upstream_state
from ..common.sharded_params import AVAILABLE, NOT_AVAILABLE, no_data
from ..common.streams import Stream, current_stream
from ..common.torch_private import OutOfMemoryError
from ..common.upstream_types import Zero3Param
from ..guards.reads_and_edits import Released, stop_watching_reads
from .all_gather import AllGatherer, GatherEvent


class State(enum.Enum):
    """Whether we have a weight gathered on this rank, and why."""

    RELEASED = enum.auto()  # though DeepSpeed may have gathered it for the script
    PREFETCHED = enum.auto()  # Note [Private copies]
    CACHED = enum.auto()  # by the memory budget. Note [Private copies]
    IN_USE = enum.auto()  # by the calls in its ds_active_sub_modules
    KEPT = enum.auto()  # for a later use
    PERSISTENT = enum.auto()  # until the optimizer steps


_PRIVATE = (State.PREFETCHED, State.CACHED)


class GroupCallId(int):
    """In ``ds_active_sub_modules``, the call of a whole group. Stock might have the weight released at this point."""


@dataclass(slots=True)
class GatherState:
    """A weight's state, which it carries as ``ds_gathered``. A reference back to the weight would make a cycle."""

    state: State = State.RELEASED
    event: GatherEvent | None = None  # None where DeepSpeed did the gathering
    private_copy: torch.Tensor | None = None

    def discard(self) -> None:
        """Forgets our copy, and lets the current stream write to the shard that its gather read."""
        if self.event is not None:
            self.event.wait(current_stream())
        self.state, self.event, self.private_copy = State.RELEASED, None, None


class ParamStates:
    """The weights of one engine that aren't released, and the transitions between their states."""

    def __init__(self, gatherer: AllGatherer) -> None:
        self.cached_ids: set[int] = set()  # the weights that go to the cache in place of being released
        self._gatherer = gatherer
        self._tracked: dict[int, Zero3Param] = {}  # by ds_id. DeepSpeed may have released some of them since.

    def having(self, state: State) -> list[Zero3Param]:
        return [param for param in self._tracked.values() if param.ds_gathered.state is state]

    def private_ids(self) -> list[int]:
        return [ds_id for ds_id, param in self._tracked.items() if param.ds_gathered.state in _PRIVATE]

    def lacking(self, params: Iterable[Zero3Param]) -> list[Zero3Param]:
        """Those of which this rank has no copy."""
        tracked = self._tracked
        return [
            param
            for param in params
            if param.ds_status is NOT_AVAILABLE
            and (param.ds_id not in tracked or param.ds_gathered.state not in _PRIVATE)
        ]

    def prefetch(
        self,
        params: dict[int, Zero3Param],
        stream: Stream,
        secondary: Collection[int] = (),
        wanted: Collection[int] | None = None,
    ) -> None:
        """Gathers all of ``params``, as the other ranks do, and removes each from there once it is launched.

        This rank keeps the copies that it lacked. If ``wanted`` is given, it keeps only those among them.
        """
        lacked = {param.ds_id for param in self.lacking(params.values()) if wanted is None or param.ds_id in wanted}
        for param, tensor, event in self._gatherer.start(list(params.values()), stream, secondary):
            del params[param.ds_id]
            if param.ds_id in lacked:
                param.ds_gathered = GatherState(State.PREFETCHED, event, tensor)
                self._tracked[param.ds_id] = param

    def claim(self, params: Iterable[Zero3Param], stream: Stream) -> list[int]:
        """Makes weights that this rank has readable on ``stream``. Returns the ids of those that were private."""
        were_private, tracked, waited_for = [], self._tracked, None
        for param in params:
            status = param.ds_status
            if status is not NOT_AVAILABLE and status is not AVAILABLE:
                raise RuntimeError(f"a module needs {param.ds_summary()}, whose all-gather nobody has waited for")
            if isinstance(param, Released):
                stop_watching_reads(param)
            if param.ds_id not in tracked:  # DeepSpeed has gathered it
                tracked[param.ds_id] = param
                vars(param).setdefault("ds_gathered", GatherState())
            gathered = param.ds_gathered
            if gathered.event is not None and gathered.event is not waited_for:  # most of a group share one
                waited_for = gathered.event
                waited_for.wait(stream)
            if status is NOT_AVAILABLE:
                param.data, param.ds_status = gathered.private_copy, AVAILABLE
                were_private.append(param.ds_id)
            elif gathered.private_copy is not None:  # DeepSpeed has gathered it since we did
                gathered.event = None
            gathered.state, gathered.private_copy = State.IN_USE, None
        return were_private

    def keep(self, param: Zero3Param) -> None:
        if param.ds_id in self._tracked and param.ds_status is not NOT_AVAILABLE:
            param.ds_gathered.state = State.PERSISTENT if param.ds_persist else State.KEPT

    def release(self, param: Zero3Param, is_stale: bool = False) -> bool:
        """Returns whether it did. A weight stays inside ``GatheredParameters``, or if a module has returned it."""
        if upstream_state.held_by_user(param) or (param.is_external_param and not is_stale):
            self.keep(param)
            return False
        gathered = param.ds_gathered if param.ds_id in self._tracked else GatherState()
        is_ours = gathered.event is not None and gathered.state not in _PRIVATE
        if param.ds_id in self.cached_ids and not is_stale and is_ours and param.ds_status is not NOT_AVAILABLE:
            gathered.state, gathered.private_copy = State.CACHED, param.data
            param.ds_status, param.data = NOT_AVAILABLE, no_data(param.dtype, param.device)
            return True
        self._tracked.pop(param.ds_id, None)
        needs_secondary = param.ds_zero_param_process_group is not None and param.ds_secondary_tensor is None
        if param.ds_status is NOT_AVAILABLE:
            gathered.discard()
        elif not is_ours or needs_secondary:
            _partition(param)  # DeepSpeed has gathered it, or must copy hpZ's secondary shard from it
        else:
            gathered.state, gathered.event = State.RELEASED, None
            param.ds_status, param.data = NOT_AVAILABLE, no_data(param.dtype, param.device)
        return True

    def discard_prefetched(self) -> None:
        for param in self.having(State.PREFETCHED):
            self._tracked.pop(param.ds_id).ds_gathered.discard()


def _partition(param: Zero3Param) -> None:
    try:
        with torch.no_grad():  # or hpZ's secondary shard would join the graph
            param.partition()
    except OutOfMemoryError:  # for that shard. The ranks use it only if all have it, and a release must not fail.
        hand_to_deepspeed(param)
        free_param(param)


def hand_to_deepspeed(param: Zero3Param) -> None:
    """Call before DeepSpeed partitions the weight, which the script may have it do in the middle of a group's call."""
    if hasattr(param, "ds_gathered"):
        param.ds_gathered.discard()
        if group_calls := {call for call in param.ds_active_sub_modules if type(call) is GroupCallId}:
            param.ds_active_sub_modules -= group_calls
            if hasattr(param, "ds_module_hooks") and (hooks := param.ds_module_hooks()) is not None:
                hooks.resume_inner_hooks()  # they will gather it again


def evict(params: Iterable[Zero3Param]) -> None:
    """Drops the cached copies of these weights."""
    for param in params:
        if hasattr(param, "ds_gathered") and param.ds_gathered.state is State.CACHED:
            param.ds_gathered.discard()


def note_shard_write(param: Zero3Param) -> None:
    """For a write that every rank makes, and that all should notice whatever it does to their own shards."""
    torch.autograd.graph.increment_version(param.ds_tensor)
    evict([param])
