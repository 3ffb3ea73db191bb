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
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from deepspeed.utils import z3_leaf_module

from .gather import gathered_bytes


class Member(NamedTuple):
    params: list[Any]
    borrowed: int  # how many of other modules' weights it had registered


class Group(NamedTuple):
    params: list[Any]  # the members'
    members: dict[int, Member]  # by id, since a graph holds this and mustn't keep the modules


class GroupFinder:
    def __init__(self, model: Any, most_bytes: int) -> None:
        self.groups: dict[Any, Group] = {}  # by head
        self._found: dict[Any, Group] = {}
        self._model = model
        self._most_bytes = most_bytes
        self._seen: dict[Any, Member] = {}
        self._inside: dict[Any, set[Any]] = defaultdict(set)
        self._given_gradients: set[Any] = set()

    def note_call(self, module: Any, params: list[Any], callers: Iterable[Any], inputs_get_gradients: bool) -> None:
        self._seen[module] = Member(params, len(module._external_params))
        for caller in callers:
            self._inside[caller].add(module)
        if inputs_get_gradients:
            self._given_gradients.add(module)

    def unfit(self) -> list[int]:
        """This rank's part in a poll. The ranks have run the same weights, but perhaps not on the same inputs."""
        modules = enumerate(self._model.modules())
        return [number for number, module in modules if module in self._inside and module not in self._given_gradients]

    def regroup(self, unfit: Collection[int], kept_as_stock: Collection[int]) -> None:
        """How long stock keeps a weight depends on its own module's place, so such a module stays on its own."""
        for number, head in enumerate(self._model.modules()):
            if head not in self._seen or head is self._model or number in unfit:
                continue
            members = {
                id(module): self._seen[module]
                for module in self._inside.get(head, ())
                if module is not head
                and not z3_leaf_module(module)
                and not any(p.ds_id in kept_as_stock or p.is_external_param for p in self._seen[module].params)
            }
            params = {param.ds_id: param for member in members.values() for param in member.params}
            with_its_own = params | {param.ds_id: param for param in self._seen[head].params}
            if params and sum(map(gathered_bytes, with_its_own.values())) <= self._most_bytes:
                self._found[head] = Group([params[ds_id] for ds_id in sorted(params)], members)

    def adopt(self) -> bool:
        """Puts the groups that were found in force. Returns whether that changes the steps of a pass."""
        found, self._found = self._found, {}
        changed = any(_ids(self.groups.get(head)) != _ids(group) for head, group in found.items())
        self.groups.update(found)
        return changed


def _ids(group: Group | None) -> list[int]:
    return [param.ds_id for param in group.params] if group else []
