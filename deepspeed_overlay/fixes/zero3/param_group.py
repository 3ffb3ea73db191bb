# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds the modules, such as a transformer's blocks, whose one call can stand for all the calls inside it.

Note [Parameter groups]
    As in FSDP2, a group's weights are gathered, released and reduced together, around the call of one module, the
    group's root. Here the groups are found from the calls of the first passes, and the script declares none.

    A root needs a positional input that gets a gradient, by which we see in good time that its backward has ended. A
    module that runs on another stream than the root is no member. Nor is the largest module of a block that is too
    large with it, such as a layer's experts. Those modules are served on their own, as is a member that is called
    elsewhere.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from deepspeed.utils import z3_leaf_module

from ..common.rank_sync import RankSync
from ..common.sharded_params import gathered_bytes
from ..common.upstream_types import Zero3Param
from .registry import ParamRegistry


class Member(NamedTuple):
    """The weights that one module was seen to use."""

    params: list[Zero3Param]
    external_count: int  # how many of other modules' weights it had registered


@dataclass(frozen=True, eq=False)
class ParamGroup:
    """The modules that run inside one root module, and whose weights are gathered as one."""

    params: list[Zero3Param]  # of the members
    members: dict[int, Member]  # by the module's id, since an autograd graph holds this and mustn't keep the modules


class GroupFinder:
    """The record of which modules call which, from which all ranks derive the same groups."""

    def __init__(self, model: Any, params: ParamRegistry, most_bytes: int) -> None:
        self.groups: dict[Any, ParamGroup] = {}  # by root
        self._model = model
        self._params = params
        self._most_bytes = most_bytes
        # What any rank has seen.
        self._members: dict[Any, Member] = {}
        self._called_inside: dict[Any, set[Any]] = defaultdict(set)
        self._on_other_streams: dict[Any, set[Any]] = defaultdict(set)  # inside each module, in any call
        # What this rank has seen.
        self._unshared: dict[Any, tuple[Member, set[tuple[Any, bool]]]] = {}  # each module with its callers
        self._callers: set[Any] = set()
        self._with_input_gradients: set[Any] = set()

    def note_call(
        self, module: Any, params: list[Zero3Param], callers: Mapping[Any, bool], inputs_get_gradients: bool
    ) -> None:
        """``callers`` says for each module whose call surrounds this one whether it runs on the same stream."""
        known = self._unshared[module][1] if module in self._unshared else set()
        self._unshared[module] = Member(params, len(module._external_params)), known.union(callers.items())
        self._callers.update(callers)
        if inputs_get_gradients:
            self._with_input_gradients.add(module)

    def regroup(self, ranks: RankSync, read_by_script: Collection[int]) -> set[int]:
        """Every rank calls this, and finds the same groups. Returns the weights whose group has changed."""
        modules = list(self._model.modules())
        self._share_calls(ranks, modules)
        unfit = self._callers - self._with_input_gradients
        unfit_anywhere = ranks.union([index for index, module in enumerate(modules) if module in unfit])
        changed: set[int] = set()
        for index, root in enumerate(modules):
            may_be_root = root in self._members and root is not self._model and index not in unfit_anywhere
            if may_be_root and (group := self._group_under(root, read_by_script)) is not None:
                before, after = _ids(self.groups.get(root)), _ids(group)
                if before != after:
                    changed.update(before, after)
                self.groups[root] = group
        return changed

    def _group_under(self, root: Any, read_by_script: Collection[int]) -> ParamGroup | None:
        """How long stock keeps a weight depends on its own module, so a weight that the script reads stays apart."""
        members = {
            id(module): self._members[module]
            for module in self._called_inside[root] - self._on_other_streams[root]
            if module is not root
            and module in self._members
            and not z3_leaf_module(module)
            and not any(p.ds_id in read_by_script or p.is_external_param for p in self._members[module].params)
        }
        own = self._members[root]
        if members and _bytes_of([own, *members.values()]) > self._most_bytes:
            largest = max(_bytes_of([member]) for member in members.values())
            if largest > self._most_bytes:
                members = {key: member for key, member in members.items() if _bytes_of([member]) < largest}
        params = {param.ds_id: param for member in members.values() for param in member.params}
        if not params or _bytes_of([own, *members.values()]) > self._most_bytes:
            return None
        return ParamGroup([params[ds_id] for ds_id in sorted(params)], members)

    def _share_calls(self, ranks: RankSync, modules: list[Any]) -> None:
        index_of = {module: index for index, module in enumerate(modules)}
        own = sorted(
            (
                index_of[module],
                member.external_count,
                [param.ds_id for param in member.params],
                [param.ds_id for param in member.params if param.is_external_param],
                sorted((index_of[caller], same_stream) for caller, same_stream in callers if caller in index_of),
            )
            for module, (member, callers) in self._unshared.items()
            if module in index_of
        )
        self._unshared = {}
        shared, _ = ranks.share(own or None)
        for index, external_count, ids, returned, callers in sorted(call for calls in shared for call in calls):
            self._members[modules[index]] = Member([self._params[ds_id] for ds_id in ids], external_count)
            for ds_id in returned:
                self._params[ds_id].is_external_param = True
            for caller, same_stream in callers:
                (self._called_inside if same_stream else self._on_other_streams)[modules[caller]].add(modules[index])


def _bytes_of(members: Iterable[Member]) -> int:
    return sum({param.ds_id: gathered_bytes(param) for member in members for param in member.params}.values())


def _ids(group: ParamGroup | None) -> list[int]:
    return [param.ds_id for param in group.params] if group else []
