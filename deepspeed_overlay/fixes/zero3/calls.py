# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The calls of ZeRO-3 modules, and the identity nodes that tell when backward enters and leaves each.

Note [The end of a group's backward]
    An input may get no gradient, and on one rank alone. Autograd runs the newest nodes first, so a group's backward is
    also over when backward reaches a call that had returned before the group's began, or when a checkpoint's own ends.
"""

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.zero.utils import apply_to_tensors_only
from deepspeed.utils import z3_leaf_module

from ..common import torch_private
from ..common.backward_marks import mark
from ..common.sharded_params import is_gathered
from ..common.streams import current_stream
from ..common.upstream_types import Zero3Param
from .inner_hooks import InnerHooks
from .linear import call_back_from_linear, is_plain_linear
from .param import GroupCallId
from .param_group import ParamGroup
from .phases import Phases
from .plan.exec_order import Kind
from .reducer import Reducer
from .release_policy import ReleasePolicy

# The ids go in ``ds_active_sub_modules``, where DeepSpeed puts those of modules, from 0 up. Later calls get lower ids.
new_call_id = itertools.count(-1, -1).__next__


class Call:
    """One call of a module. Its backward begins at any of its outputs, and ends at the last of its inputs."""

    __slots__ = (
        *("_backward_calls", "id", "group", "params", "is_linear", "is_recomputed", "stream"),
        *("first_node", "id_at_return", "inputs", "inputs_left", "backward_id"),
    )

    def __init__(self, backward_calls: "BackwardCalls", module: Any, group: ParamGroup | None) -> None:
        self._backward_calls = weakref.ref(backward_calls)  # the graph holds this call, and may outlive the model
        self.id = new_call_id() if group is None else GroupCallId(new_call_id())
        self.group = group
        self.params = params_of(module, group)
        self.is_linear = is_plain_linear(module)  # asked before the call, in which a hook may remove itself
        self.is_recomputed = torch_private.in_backward()
        self.stream = current_stream()  # on which its weights were claimed
        self.first_node = torch_private.next_node_number()
        self.id_at_return = 0
        self.inputs = self.inputs_left = 0  # that need a gradient
        self.backward_id = -1  # of the backward that has reached it

    def mark_input(self, tensor: torch.Tensor) -> Any:
        self.inputs += tensor.requires_grad
        return mark(tensor, self._input_reached)  # even with no weights, since forward may yet look some up

    @torch_private.never_compiled
    def output_reached(self) -> None:
        self._calls().begin(self)

    def member_reached(self, params: list[Zero3Param]) -> None:
        """Backward may come in by a tensor that left the group by another way than the root's outputs."""
        if self not in self._calls().open:
            self.output_reached()
        self.ensure_readable(params)

    def ensure_readable(self, params: list[Zero3Param]) -> None:
        """A member may run on another stream, or after the script has had DeepSpeed release its weights."""
        if current_stream() != self.stream or not all(map(is_gathered, params)):
            self._refetch(params)

    def _input_reached(self) -> None:
        if self.params:
            self._count_input()

    @torch_private.never_compiled
    def _count_input(self) -> None:
        self._calls().input_reached(self)

    @torch_private.never_compiled
    def _refetch(self, params: list[Zero3Param]) -> None:
        self._calls().refetch(params, self.id)

    def _calls(self) -> "BackwardCalls":
        if (calls := self._backward_calls()) is None:
            raise RuntimeError("backward has reached a ZeRO-3 model that was deleted, whose weights it can't gather")
        return calls


class BackwardCalls:
    """The calls of one model's modules whose backward has begun and not yet ended. Each holds its weights gathered."""

    def __init__(
        self, phases: Phases, policy: ReleasePolicy, reducer: Reducer | None, inner_hooks: InnerHooks
    ) -> None:
        self.open: dict[Call, None] = {}  # the oldest first
        self._phases = phases
        self._policy = policy
        self._reducer = reducer
        self._inner_hooks = inner_hooks
        self._lock = threading.RLock()  # autograd has a thread for each device

    def begin(self, call: Call) -> None:
        with self._lock:
            self._at_module_boundary()
            if call in self.open:
                return
            call.backward_id, call.stream, call.inputs_left = (
                torch_private.backward_id(),
                current_stream(),
                call.inputs,
            )
            for other in [other for other in self.open if other.group is not None]:
                began_after_the_return = other.id < call.id_at_return  # the ids count down
                if other.backward_id == call.backward_id and began_after_the_return:
                    self._end(other)  # Note [The end of a group's backward]
            if call.group is not None and call.is_recomputed:
                torch_private.after_this_backward(lambda: self._end(call))
            self.open[call] = None
            self._phases.fetch(call.params, call.id, Kind.BACKWARD)
            if call.group is not None:
                self._inner_hooks.suspend(call.group, call.id, backward_may_bypass_root=False)

    def input_reached(self, call: Call) -> None:
        with self._lock:
            self._at_module_boundary()
            call.inputs_left -= 1
            if call.inputs_left == 0:
                self._end(call)

    def end_all(self) -> None:
        """Ends the calls whose inputs got no gradient, and those of a backward that raised."""
        while self.open:
            self._end(next(reversed(self.open)))

    def refetch(self, params: list[Zero3Param], call_id: int) -> None:
        with self._lock:
            self._phases.refetch(params, call_id)

    def release(self, params: list[Zero3Param], call_id: int) -> None:
        with self._lock:
            self._policy.release(params, call_id)

    def _end(self, call: Call) -> None:
        with self._lock:
            if call in self.open:
                del self.open[call]
                self._inner_hooks.resume(call.id)
                self._policy.release(call.params, call.id)

    def _at_module_boundary(self) -> None:
        self._phases.note_backward()
        if self._reducer is not None:
            self._reducer.reduce_arrived()


def mark_inputs(args: tuple[Any, ...], mark_input: Callable[[torch.Tensor], Any]) -> Any:
    if len(args) == 1 and type(args[0]) is torch.Tensor:  # the usual case, which needs no search
        return (mark_input(args[0]),)
    return apply_to_tensors_only(mark_input, args)


def mark_outputs(output: Any, reached: Callable[[], None] | None, is_linear: bool) -> tuple[Any, list[torch.Tensor]]:
    """Returns what the module's caller gets in place of ``output``, and the tensors in ``output``."""
    if type(output) is torch.Tensor:
        if is_linear and reached is not None and call_back_from_linear(output, reached):
            return output, [output]
        return mark(output, reached), [output]
    tensors = []

    def mark_output(tensor: torch.Tensor) -> Any:
        tensors.append(tensor)
        return mark(tensor, reached)

    return apply_to_tensors_only(mark_output, output, _unknown_output if reached else None), tensors


def params_of(module: Any, group: ParamGroup | None = None) -> list[Zero3Param]:
    """The weights that a call of ``module`` needs, in an order that is the same on every rank."""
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
