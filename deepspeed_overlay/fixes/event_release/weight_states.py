# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The state of each ZeRO-3 weight. Nothing else changes it.

Note [Prefetch is private]
    To DeepSpeed a prefetched weight is ``NOT_AVAILABLE`` until its module claims it. Other code that wants it
    meanwhile, such as ``GatheredParameters``, gathers its own copy and never meets a weight in flight. Partitioning
    that copy may change the shard, so it discards ours.

Note [Parked weights]
    A weight that the memory budget keeps is as private between its uses, so a script finds what it would on stock.
    Any rank may lose its copy, or find that the shard has changed. Each pass begins by dropping those on all ranks.
"""

import enum
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus, free_param

from ..common import upstream_state
from ..common.streams import Stream, current_stream
from ..common.torch_private import OutOfMemoryError
from .gather import GatheredWeight, WeightGatherer
from .watched_weights import no_data, stop_watching_reads

_NOT_AVAILABLE = ZeroParamStatus.NOT_AVAILABLE


class State(enum.Enum):
    """Whether a weight is gathered on this rank, and why."""

    RELEASED = enum.auto()  # as far as we go: DeepSpeed may have gathered it for the user
    PREFETCHED = enum.auto()  # Note [Prefetch is private]
    PARKED = enum.auto()  # Note [Parked weights]
    IN_USE = enum.auto()  # by the modules in its ds_active_sub_modules
    KEPT = enum.auto()  # for a later use
    PERSISTENT = enum.auto()  # kept until the optimizer steps


_PRIVATE = (State.PREFETCHED, State.PARKED)


class GroupUser(int):
    """In ``ds_active_sub_modules``: a group's call, at a point where stock may have the weight released."""


@dataclass(slots=True)
class _Residence:
    """A parameter carries this as ``ds_residence``. It doesn't refer back, which would make a cycle."""

    state: State = State.RELEASED
    copy: GatheredWeight | None = None  # None where DeepSpeed did the gathering
    unclaimed: torch.Tensor | None = None

    def disown(self) -> None:
        """Forget our copy, and let the current stream write the shard that its gather read."""
        if self.copy is not None:
            self.copy.wait(current_stream())
        self.state, self.copy, self.unclaimed = State.RELEASED, None, None


class WeightStates:
    """Its methods run for every weight in every pass, so they spell out what ``is_gathered`` does."""

    def __init__(self, gatherer: WeightGatherer) -> None:
        self._gatherer = gatherer
        self.parks: set[int] = set()  # the weights to park in place of releasing them
        self._held: dict[int, Any] = {}  # every weight that isn't released, and maybe some that are

    def having(self, state: State) -> list[Any]:
        return [param for param in self._held.values() if param.ds_residence.state is state]

    def private(self) -> list[Any]:
        return [param for param in self._held.values() if param.ds_residence.state in _PRIVATE]

    def lacking(self, params: Iterable[Any]) -> list[Any]:
        held = self._held
        return [
            param
            for param in params
            if param.ds_status is _NOT_AVAILABLE
            and (param.ds_id not in held or param.ds_residence.state not in _PRIVATE)
        ]

    def prefetch(
        self, params: dict[int, Any], stream: Stream, cut: Collection[int] = (), wanted: Collection[int] | None = None
    ) -> None:
        """Gathers them all, as the other ranks do, and takes each out of ``params`` once it has started.

        Keeps those that it lacks, of the ``wanted`` ones or of all.
        """
        lacked = {param.ds_id for param in self.lacking(params.values()) if wanted is None or param.ds_id in wanted}
        for param, tensor, copy in self._gatherer.start(list(params.values()), stream, cut):
            del params[param.ds_id]
            if param.ds_id in lacked:
                param.ds_residence = _Residence(State.PREFETCHED, copy, tensor)
                self._held[param.ds_id] = param

    def claim(self, param: Any, stream: Stream) -> bool:
        """Make a prefetched or gathered weight readable on ``stream``. Returns whether it has only now arrived."""
        if param.ds_status is ZeroParamStatus.INFLIGHT:
            raise RuntimeError(f"a module needs {param.ds_summary()}, whose all-gather nobody has waited for")
        stop_watching_reads(param)
        if param.ds_id not in self._held:  # DeepSpeed has gathered it
            self._held[param.ds_id] = param
            vars(param).setdefault("ds_residence", _Residence())
        residence, arrives = param.ds_residence, param.ds_status is _NOT_AVAILABLE
        if residence.copy is not None:
            residence.copy.wait(stream)
        if arrives:
            param.data, param.ds_status = residence.unclaimed, ZeroParamStatus.AVAILABLE
        elif residence.state in _PRIVATE:  # DeepSpeed has gathered it meanwhile
            residence.copy = None
        residence.state, residence.unclaimed = State.IN_USE, None
        return arrives

    def keep(self, param: Any) -> None:
        if param.ds_id in self._held and param.ds_status is not _NOT_AVAILABLE:
            param.ds_residence.state = State.PERSISTENT if param.ds_persist else State.KEPT

    def release(self, param: Any, is_stale: bool = False) -> bool:
        """Says whether it went. One that the user holds stays, as does a fresh one that a module has returned."""
        if upstream_state.held_by_user(param) or (param.is_external_param and not is_stale):
            self.keep(param)
            return False
        residence = param.ds_residence if param.ds_id in self._held else _Residence()
        is_ours = residence.copy is not None and residence.state not in _PRIVATE
        if param.ds_id in self.parks and not is_stale and is_ours and param.ds_status is not _NOT_AVAILABLE:
            residence.state, residence.unclaimed = State.PARKED, param.data
            param.ds_status, param.data = _NOT_AVAILABLE, no_data(param.dtype, param.device)
            return True
        self._held.pop(param.ds_id, None)
        needs_secondary = param.ds_zero_param_process_group is not None and param.ds_secondary_tensor is None
        if param.ds_status is _NOT_AVAILABLE:
            residence.disown()
        elif not is_ours or needs_secondary:
            _partition(param)  # DeepSpeed gathered it, or must cut hpZ's secondary shard from it
        else:
            residence.state, residence.copy = State.RELEASED, None
            param.ds_status, param.data = _NOT_AVAILABLE, no_data(param.dtype, param.device)
        return True

    def discard_prefetched(self) -> None:
        for param in self.having(State.PREFETCHED):
            self._held.pop(param.ds_id).ds_residence.disown()


def _partition(param: Any) -> None:
    try:
        with torch.no_grad():  # or hpZ's secondary shard would join the graph
            param.partition()
    except OutOfMemoryError:  # for that shard. The ranks use it only if all have it, and a release must not fail.
        hand_to_deepspeed(param)
        free_param(param)


def hand_to_deepspeed(param: Any) -> None:
    """DeepSpeed is about to partition it."""
    if hasattr(param, "ds_residence"):
        param.ds_residence.disown()
        param.ds_active_sub_modules -= {user for user in param.ds_active_sub_modules if type(user) is GroupUser}


def unpark(params: Iterable[Any]) -> None:
    for param in params:
        if hasattr(param, "ds_residence") and param.ds_residence.state is State.PARKED:
            param.ds_residence.disown()


def is_gathered(param: Any) -> bool:
    return param.ds_status is not _NOT_AVAILABLE
