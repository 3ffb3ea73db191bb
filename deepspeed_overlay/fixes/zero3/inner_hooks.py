# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Takes our hooks off the modules inside a parameter group while the group's root runs, so that they are plain torch.

Note [No hooks inside a group]
    The root's call has gathered the group's weights, so its members need no hook. Stock's hooks do, however, put an
    identity node at every module's inputs and outputs. Those nodes decide how autograd groups the sum of a tensor's
    gradients, and so the last bit of the weights. On two ranks we promise stock's bits, and keep the members' hooks
    and nodes. On more ranks the sums have plain torch's order.

    As under FSDP2, a side stream that a block first uses after it was grouped is not synchronized by us. It must wait
    for the root's stream, and be joined before the root returns. A stream that takes the block's activations does
    both.

    The hooks are off only during the root's forward and its backward, in which checkpointing may call the members
    again. So a member that is called on its own is served as ever. They come back at once if the script has DeepSpeed
    release one of the group's weights.

Note [Backward from inside a group]
    A loss may use a tensor from inside a group and ignore the root's outputs. Backward then reaches the members' nodes
    with the group released. That is safe for three reasons:

    - A linear layer saves its weight in a form that is gathered when backward needs it.
    - A member with any other weight, such as a norm, keeps its hooks, and tells the group when backward reaches it. It
      needn't if the root is checkpointed, since its nodes then get the weight from a recomputation of the root.
    - A released weight is given a gradient of zeros to add to, since autograd would shape a new one like the weight.
"""

import functools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from ..common import torch_private
from ..common.released_gradients import set_gradient
from ..common.sharded_params import NOT_AVAILABLE
from ..common.upstream_types import Zero3Param
from .linear import is_plain_linear
from .param_group import ParamGroup


class _Member(NamedTuple):
    """One member of a group, with the handles of our two hooks on it."""

    module: Any
    before: RemovableHandle
    after: RemovableHandle
    external_count: int  # as the group was found. A module that has registered more since is served on its own.

    def can_lose_its_hooks(self) -> bool:
        """A member that has hooks of the script's keeps ours, so that their order stands."""
        has_only_ours = all(list(_table_of(handle)) == [handle.id] for handle in (self.before, self.after))
        return has_only_ours and len(self.module._external_params) == self.external_count


class _Hooks:
    """Our hooks on some members, as flat lists, since they come off and go back twice for each block in each pass."""

    def __init__(self, members: list[_Member]) -> None:
        self._members = members
        handles = [handle for member in members for handle in (member.before, member.after)]
        self._tables = list(map(_table_of, handles))
        self._ids = [handle.id for handle in handles]
        self._watched = self._tables + [member.module._external_params for member in members]
        self._usual_sizes = [1] * len(handles) + [member.external_count for member in members]
        self._taken: list[Any] = []

    def take_off(self) -> "_Hooks":
        """Returns the hooks that have come off, which are these unless the script has changed some member."""
        is_usual = list(map(len, self._watched)) == self._usual_sizes
        if not (is_usual and all(map(operator.contains, self._tables, self._ids))):
            return _Hooks([member for member in self._members if member.can_lose_its_hooks()]).take_off()
        self._taken = list(map(OrderedDict.pop, self._tables, self._ids))
        return self

    def put_back(self) -> None:
        """Ours go ahead of any hook that the script has registered meanwhile."""
        script_has_added = any(self._tables)
        for table, handle_id, hook in zip(self._tables, self._ids, self._taken, strict=True):
            table[handle_id] = hook
            if script_has_added:
                table.move_to_end(handle_id, last=False)


def _table_of(handle: RemovableHandle) -> Any:
    return handle.hooks_dict_ref()


class InnerHooks:
    """The hooks of one model's modules, by the groups inside which they can be suspended."""

    def __init__(self, keeps_stock_bits: bool) -> None:
        """With ``keeps_stock_bits`` no hook is ever suspended."""
        self.keeps_stock_bits = keeps_stock_bits
        self._handles: dict[int, tuple[Any, RemovableHandle, RemovableHandle]] = {}  # by the module's id
        self._by_group: weakref.WeakKeyDictionary[ParamGroup, tuple[_Hooks, _Hooks]] = weakref.WeakKeyDictionary()
        self._suspended: dict[int, _Hooks] = {}  # by the id of the root's call

    def add(self, module: Any, before: RemovableHandle, after: RemovableHandle) -> None:
        """These hooks replace any earlier ones, which a library can't remove while they are suspended."""
        self.resume_all()
        for handle in self._handles.get(id(module), (module,))[1:]:
            handle.remove()
        self._handles[id(module)] = module, before, after
        self._by_group.clear()

    def suspend(self, group: ParamGroup, call_id: int, backward_may_bypass_root: bool) -> None:
        """If ``backward_may_bypass_root``, some members keep their hooks. See Note [Backward from inside a group]."""
        if self.keeps_stock_bits or torch_private.compiler_in_use():  # compiled code keeps the hooks that it has seen
            return
        if group not in self._by_group:
            self._by_group[group] = self._find_hooks(group)
        of_all, of_linear_layers = self._by_group[group]
        self._suspended[call_id] = (of_linear_layers if backward_may_bypass_root else of_all).take_off()

    def resume(self, call_id: int) -> None:
        if call_id in self._suspended:
            self._suspended.pop(call_id).put_back()

    def resume_all(self) -> None:
        for call_id in list(self._suspended):
            self.resume(call_id)

    def _find_hooks(self, group: ParamGroup) -> tuple[_Hooks, _Hooks]:
        """Those of all members, and those of the members that use no weights but a linear layer's."""
        members = [
            (_Member(*self._handles[key], member.external_count), {param.ds_id for param in member.params})
            for key, member in group.members.items()
            if key in self._handles
        ]
        linear = {ds_id for member, ids in members if is_plain_linear(member.module) for ds_id in ids}
        return _Hooks([member for member, _ in members]), _Hooks([member for member, ids in members if ids <= linear])


def accept_gradients_while_released(params: Iterable[Zero3Param]) -> list[RemovableHandle]:
    """See Note [Backward from inside a group]."""
    trainable = (param for param in params if param.requires_grad)
    return [param.register_hook(functools.partial(_before_accumulation, weakref.ref(param))) for param in trainable]


def _before_accumulation(reference: weakref.ref[Zero3Param], _: torch.Tensor) -> None:
    if (param := reference()) is None or param.ds_status is not NOT_AVAILABLE:
        return
    if param.grad is None and torch_private.backward_accumulates():
        set_gradient(param)
