# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""One call of a ZeRO-3 module, and the identity nodes that tell when backward enters and leaves it.

The autograd graph gets the same identity nodes as with DeepSpeed's hooks, around weightless modules too: the nodes
decide the order in which gradients are summed, and so the last bit of the weights.

Note [A group's end]
    An input may get no gradient, and on one rank alone. Autograd runs the newest nodes first, so a group's backward is
    also over when it reaches a call that had returned before the group's began, or when a checkpoint's own ends.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from deepspeed.runtime.zero.utils import apply_to_tensors_only
from deepspeed.utils import z3_leaf_module

from ..common import torch_private
from ..common.backward_marks import mark
from ..common.streams import current_stream
from .groups import Group
from .itinerary import Kind
from .lean_linear import call_back_from_linear, is_plain_linear
from .weight_states import GroupUser, is_gathered

if TYPE_CHECKING:
    from .module_hooks import ModuleHooks

new_user = itertools.count(-1, -1).__next__  # for ds_active_sub_modules, where DeepSpeed puts module ids from 0 up


class Call:
    """Its backward begins at any of its outputs, and ends at the last of its inputs."""

    __slots__ = (
        *("_hooks", "group", "params", "user", "recompute", "first_node", "inputs", "inputs_left"),
        *("linear", "ended", "backward", "stream"),
    )

    def __init__(self, hooks: "ModuleHooks", module: Any, group: Group | None) -> None:
        self._hooks = weakref.ref(hooks)  # the graph holds this call, and may outlive the model
        self.group = group
        self.params = params_of(module, group)
        self.linear = is_plain_linear(module)  # asked before the call, in which a hook may remove itself
        self.user = new_user() if group is None else GroupUser(new_user())
        self.recompute = torch_private.in_backward()
        self.first_node = torch_private.next_node_number()
        self.inputs = self.inputs_left = 0
        self.ended = 0  # on the scale of ``user``, which falls
        self.backward = -1  # the id of the one that it is open in
        self.stream = current_stream()  # that its weights were claimed on

    def end_forward(self) -> None:
        self.ended = new_user()

    @property
    def hooks(self) -> "ModuleHooks":
        hooks = self._hooks()
        if hooks is None:
            raise RuntimeError("backward has reached a ZeRO-3 model that was deleted, whose weights it can't gather")
        return hooks

    def mark_input(self, tensor: torch.Tensor) -> Any:
        self.inputs += tensor.requires_grad
        return mark(tensor, self.input_done)  # forward may yet find weights that it borrows

    @torch_private.never_compiled
    def output_reached(self) -> None:
        hooks = self.hooks
        with hooks.lock:
            hooks.at_module_edge()
            if self not in hooks.in_backward:
                self.backward, self.stream, self.inputs_left = (
                    torch_private.backward_id(),
                    current_stream(),
                    self.inputs,
                )
                for other in [other for other in hooks.in_backward if other.group is not None]:  # Note [A group's end]
                    if other.backward == self.backward and other.user < self.ended:
                        other.end_backward()
                if self.group is not None and self.recompute:
                    torch_private.after_this_backward(self.end_backward)
                hooks.in_backward[self] = None
                hooks.schedule.acquire(self.params, self.user, Kind.BACKWARD, self.linear)

    def member_reached(self, params: list[Any]) -> None:
        """Backward may come in by a tensor that left the group by another way than its outputs."""
        if self not in self.hooks.in_backward:
            self.output_reached()
        self.keep_hold_of(params)

    def keep_hold_of(self, params: list[Any]) -> None:
        """A member may run on another stream, or after the script has had DeepSpeed release its weights."""
        if current_stream() != self.stream or not all(map(is_gathered, params)):
            self._regain(params)

    @torch_private.never_compiled
    def _regain(self, params: list[Any]) -> None:
        hooks = self.hooks
        with hooks.lock:
            hooks.schedule.regain(params, self.user)

    def input_done(self) -> None:
        if self.params:
            self._input_done()

    @torch_private.never_compiled
    def _input_done(self) -> None:
        hooks = self.hooks
        with hooks.lock:
            hooks.at_module_edge()
            self.inputs_left -= 1
            if self.inputs_left == 0:
                self.end_backward()

    def end_backward(self) -> None:
        hooks = self.hooks
        with hooks.lock:
            if self in hooks.in_backward:
                del hooks.in_backward[self]
                hooks.schedule.copies.release(self.params, self.user)


def mark_inputs(args: tuple[Any, ...], mark_input: Callable[[torch.Tensor], Any]) -> Any:
    if len(args) == 1 and type(args[0]) is torch.Tensor:  # the usual case, which needs no search
        return (mark_input(args[0]),)
    return apply_to_tensors_only(mark_input, args)


def mark_outputs(output: Any, reached: Callable[[], None] | None, linear: bool) -> tuple[Any, list[torch.Tensor]]:
    """Returns what the module's caller gets in place of ``output``, and the tensors in ``output``."""
    if type(output) is torch.Tensor:
        if linear and reached is not None and call_back_from_linear(output, reached):
            return output, [output]
        return mark(output, reached), [output]
    tensors = []

    def mark_output(tensor: torch.Tensor) -> Any:
        tensors.append(tensor)
        return mark(tensor, reached)

    return apply_to_tensors_only(mark_output, output, _unknown_output if reached else None), tensors


def params_of(module: Any, group: Group | None = None) -> list[Any]:
    is_leaf = module._modules and z3_leaf_module(module)
    own = module.parameters() if is_leaf else dict.values(module._parameters)
    params = [param for param in own if param is not None]
    if group is not None and not params and not module._external_params:
        return group.params
    if len(params) > 1 or module._external_params or group is not None:
        others = (*module._external_params.values(), *(group.params if group else ()))
        by_id = {param.ds_id: param for param in (*params, *others)}
        return [by_id[ds_id] for ds_id in sorted(by_id)]
    return params


def _unknown_output(value: object) -> str:
    return f"ZeRO-3 can't find tensors in a module's output of type {type(value)}, so backward may miss its weights."
