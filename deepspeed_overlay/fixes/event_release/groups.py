# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds the modules, such as a transformer's blocks, whose one call can stand for all the calls inside it.

Note [Groups]
    A group's weights are gathered, released and reduced together, around the call of its head. Inside that call a
    member only sees to it that its weights are still there, and that autograd adds gradients up as on stock. So too
    while checkpointing recomputes it in the head's backward. Any other module, and a member that is called elsewhere,
    is served on its own. A head needs an input that gets a gradient, to see in good time that its backward has ended.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from deepspeed.utils import z3_leaf_module

from ..common.consensus import Consensus
from .gather import gathered_bytes


class Member(NamedTuple):
    """The weights that one module was seen to use."""

    params: list[Any]
    borrowed: int  # how many of other modules' weights it had registered


class Group(NamedTuple):
    """The modules that run inside one module, such as a block, and whose weights are gathered as one."""

    params: list[Any]  # the members'
    members: dict[int, Member]  # by id, since a graph holds this and mustn't keep the modules


class GroupFinder:
    """The record of which modules call which, from which all ranks derive the same groups."""

    def __init__(self, model: Any, params: Mapping[int, Any], most_bytes: int) -> None:
        self.groups: dict[Any, Group] = {}  # by head
        self._found: dict[Any, Group] = {}
        self._model = model
        self._params = params
        self._most_bytes = most_bytes
        self._seen: dict[Any, Member] = {}  # by any rank
        self._inside: dict[Any, set[Any]] = defaultdict(set)  # likewise
        self._notes: dict[Any, tuple[Member, set[Any]]] = {}  # with its callers, which the others haven't heard of
        self._callers: set[Any] = set()  # on this rank
        self._given_gradients: set[Any] = set()  # likewise

    def note_call(self, module: Any, params: list[Any], callers: Iterable[Any], inputs_get_gradients: bool) -> None:
        known = self._notes[module][1] if module in self._notes else set()
        self._notes[module] = Member(params, len(module._external_params)), known.union(callers)
        self._callers |= self._notes[module][1]
        if inputs_get_gradients:
            self._given_gradients.add(module)

    def regroup(self, consensus: Consensus, kept_as_stock: Collection[int]) -> None:
        """Every rank calls this, and finds the same groups.

        How long stock keeps a weight depends on its own module's place, so such a module stays on its own.
        """
        modules = list(self._model.modules())
        self._share_notes(consensus, modules)
        unfit = consensus.union(
            [n for n, module in enumerate(modules) if module in self._callers and module not in self._given_gradients]
        )
        for number, head in enumerate(modules):
            if head not in self._seen or head is self._model or number in unfit:
                continue
            members = {
                id(module): self._seen[module]
                for module in self._inside.get(head, ())
                if module is not head
                and module in self._seen
                and not z3_leaf_module(module)
                and not any(p.ds_id in kept_as_stock or p.is_external_param for p in self._seen[module].params)
            }
            params = {param.ds_id: param for member in members.values() for param in member.params}
            with_its_own = params | {param.ds_id: param for param in self._seen[head].params}
            if params and sum(map(gathered_bytes, with_its_own.values())) <= self._most_bytes:
                self._found[head] = Group([params[ds_id] for ds_id in sorted(params)], members)

    def adopt(self) -> set[int]:
        """Puts the groups that were found in force. Returns the weights whose steps that changes."""
        found, self._found = self._found, {}
        changed = {
            ds_id
            for head, group in found.items()
            if _ids(self.groups.get(head)) != _ids(group)
            for ds_id in (*_ids(self.groups.get(head)), *_ids(group))
        }
        self.groups.update(found)
        return changed

    def _share_notes(self, consensus: Consensus, modules: list[Any]) -> None:
        number_of = {module: number for number, module in enumerate(modules)}
        notes = sorted(
            (
                number_of[module],
                member.borrowed,
                [param.ds_id for param in member.params],
                [param.ds_id for param in member.params if param.is_external_param],
                sorted(number_of[caller] for caller in callers if caller in number_of),
            )
            for module, (member, callers) in self._notes.items()
            if module in number_of
        )
        self._notes = {}
        shared, _ = consensus.share(notes or None)
        for number, borrowed, ids, returned, callers in sorted(note for notes in shared for note in notes):
            self._seen[modules[number]] = Member([self._params[ds_id] for ds_id in ids], borrowed)
            for ds_id in returned:
                self._params[ds_id].is_external_param = True
            for caller in callers:
                self._inside[modules[caller]].add(modules[number])


def _ids(group: Group | None) -> list[int]:
    return [param.ds_id for param in group.params] if group else []
