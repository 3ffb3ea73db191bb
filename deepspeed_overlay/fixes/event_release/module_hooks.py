# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The hooks that tell a ``GatherSchedule`` when each module runs, forward and backward.

They stand in for DeepSpeed's four hooks per module, which cost more host time than a small layer takes on the device.
The autograd graph gets the same identity nodes as with those, around weightless modules too: the nodes decide the
order in which gradients are summed, and so the last bit of the weights.
"""

import itertools
import sys
import threading
import weakref
from typing import Any

import torch
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.partition_parameters import register_external_parameter
from deepspeed.runtime.zero.utils import apply_to_tensors_only
from deepspeed.utils import z3_leaf_module

from ..common import torch_private
from ..common.backward_marks import mark
from ..common.hook_watch import discount_hooks
from .forward_edits import Before, ForwardEdits
from .gradients import GradientRelease
from .lean_linear import call_back_from_linear, is_plain_linear
from .released_reads import explain
from .saved_views import unpin_saved_views
from .schedule import GatherSchedule

_users = itertools.count(-1, -1)  # for ds_active_sub_modules, where DeepSpeed puts module ids from 0 up


class _Call:
    """One call of a module. Its backward begins at any of its outputs, and ends at the last of its inputs."""

    __slots__ = ("_hooks", "params", "user", "recompute", "first_node", "inputs", "inputs_left", "befores", "linear")

    def __init__(self, hooks: "ModuleHooks", module: Any) -> None:
        self._hooks = weakref.ref(hooks)  # the graph holds this call, and may outlive the model
        self.params = _params_of(module)
        self.linear = is_plain_linear(module)  # asked before the call, in which a hook may remove itself
        self.user = next(_users)
        self.recompute = torch_private.in_backward()
        self.first_node = torch_private.next_node_number()
        self.inputs = self.inputs_left = 0
        self.befores: list[Before] = []

    @property
    def hooks(self) -> "ModuleHooks":
        hooks = self._hooks()
        if hooks is None:
            raise RuntimeError("backward has reached a ZeRO-3 model that was deleted, whose weights it can't gather")
        return hooks

    def mark_input(self, tensor: torch.Tensor) -> Any:
        self.inputs += tensor.requires_grad
        return mark(tensor, self.input_done)  # forward may yet find weights that it borrows

    def mark_outputs(self, output: Any) -> tuple[Any, list[torch.Tensor]]:
        """Returns what the module's caller gets in place of ``output``, and the tensors in ``output``."""
        reached = self.output_reached if self.params else None
        if type(output) is torch.Tensor:  # the usual case, which needs no search
            if self.linear and reached is not None and call_back_from_linear(output, reached):
                return output, [output]
            return mark(output, reached), [output]
        tensors = []

        def mark_output(tensor: torch.Tensor) -> Any:
            tensors.append(tensor)
            return mark(tensor, reached)

        return apply_to_tensors_only(mark_output, output, _unknown_output if self.params else None), tensors

    @torch_private.never_compiled
    def output_reached(self) -> None:
        hooks = self.hooks
        with hooks.lock:
            hooks.at_module_edge()
            if self not in hooks.in_backward:
                hooks.in_backward[self] = None
                self.inputs_left = self.inputs
                hooks.schedule.acquire(self.params, self.user)

    def input_done(self) -> None:
        if self.params:
            self._input_done()

    @torch_private.never_compiled
    def _input_done(self) -> None:
        hooks = self.hooks
        with hooks.lock:
            hooks.at_module_edge()
            self.inputs_left -= 1
            if self.inputs_left == 0 and self in hooks.in_backward:
                del hooks.in_backward[self]
                hooks.schedule.release(self.params, self.user)


class ModuleHooks:
    def __init__(self, model: Any, schedule: GatherSchedule, gradients: GradientRelease | None) -> None:
        self.schedule = schedule
        self._model = model  # whoever keeps a part of the model keeps the engine that gathers for it
        self._gradients = gradients
        self.in_backward: dict[_Call, None] = {}
        self.lock = threading.RLock()  # autograd has a thread per device
        self._in_forward: list[tuple[Any, _Call]] = []
        self._edits = ForwardEdits(schedule)
        self._trains_in_eval_mode = False

    def register(self, root: Any) -> list[Any]:
        """Hook ``root`` and the modules under it. Returns the handles."""
        before, after = torch_private.never_compiled(self._before), torch_private.never_compiled(self._after)
        handles, seen, todo = [], set(), [root]
        while todo:
            module = todo.pop()
            if module not in seen:
                seen.add(module)
                handles.append(module.register_forward_pre_hook(before))
                handles.append(module.register_forward_hook(after, always_call=True))
                todo.extend([] if z3_leaf_module(module) else module.children())
        return handles

    def begin_pass(self) -> None:
        if not torch_private.in_backward():  # else checkpointing is recomputing the whole model
            self._end_calls_in_backward()
            self._trains_in_eval_mode &= not self._model.training
            in_training_mode = self._model.training or self._trains_in_eval_mode
            self.schedule.begin_pass(evaluating=not (torch.is_grad_enabled() and in_training_mode))

    def at_module_edge(self) -> None:
        """A module's backward begins or ends."""
        if self.schedule.evaluating:
            self._trains_in_eval_mode = not self._model.training
            self.schedule.begin_backward()
        if self._gradients is not None and self._gradients.arrived:
            self._gradients.at_module_edge()

    def end_backward(self) -> None:
        self._end_calls_in_backward()
        self.schedule.release_idle()

    def release_all(self) -> None:
        self._end_calls_in_backward()
        self.schedule.forget_copies()

    def _end_calls_in_backward(self) -> None:
        """Release for the calls whose inputs got no gradient, and for those of a backward that raised."""
        while self.in_backward:
            call, _ = self.in_backward.popitem()
            self.schedule.release(call.params, call.user)
        self._edits.end_pass()

    @torch.compiler.disable
    def begin_engine_forward(self) -> None:
        """No hook runs for a ``KeyboardInterrupt``. The model may call itself, so its own hooks can't tell."""
        while self._in_forward:
            _, call = self._in_forward.pop()
            parameter_offload.FWD_MODULE_STACK.pop()
            self.schedule.release(call.params, call.user)
        if self._gradients is not None:
            self._gradients.hooks.begin_forward()

    def _before(self, module: Any, args: tuple[Any, ...]) -> Any:
        call = _Call(self, module)
        begins_no_pass = not self._in_forward and not call.recompute and module is not self._model
        if begins_no_pass and self.schedule.watches_shards_of(module):
            self.schedule.refresh(every_rank_comes=False)
        self._in_forward.append((module, call))
        parameter_offload.FWD_MODULE_STACK.append(module)  # where DeepSpeed registers the external weights it finds
        if call.params:
            self.schedule.acquire(call.params, call.user, call.recompute)
            if _may_unpin(call):
                call.befores = self._edits.before(module, call.params)
        if len(args) == 1 and type(args[0]) is torch.Tensor:  # the usual case, which needs no search
            return (call.mark_input(args[0]),)
        return apply_to_tensors_only(call.mark_input, args)

    def _after(self, module: Any, args: tuple[Any, ...], output: Any) -> Any:
        """Also runs when the module, or an earlier hook, has raised."""
        if not self._in_forward or self._in_forward[-1][0] is not module:
            return None
        _, call = self._in_forward.pop()
        parameter_offload.FWD_MODULE_STACK.pop()
        if output is None:
            explain(sys.exc_info()[1])
        if module._external_params:
            call.params = _params_of(module)  # it may have found more
        marked, outputs = call.mark_outputs(output)
        for value in outputs or getattr(output, "__dict__", {}).values():
            param = value if hasattr(value, "ds_id") else getattr(value, "ds_param_alias", None)
            if isinstance(param, torch.Tensor):
                _pass_to_caller(module, param)
        if call.params:
            if _may_unpin(call):
                self._edits.after(call.befores)
                pinned = [p for p in call.params if not p.ds_persist and torch_private.has_views(p)]
                if pinned:
                    unpin_saved_views(
                        [p for p in pinned if p.ds_id not in self._edits.edited], outputs, call.first_node
                    )
            self.schedule.release(call.params, call.user, call.recompute)
        if torch_private.has_backward_hooks(module):  # a leaf's, for which torch hooks the inputs and the outputs
            discount_hooks((call.inputs > 0 and torch.is_grad_enabled()) + any(t.requires_grad for t in outputs))
        if not self._in_forward and not call.recompute:
            if not torch.is_grad_enabled():
                self.schedule.release_idle()  # no backward follows
            self.schedule.watch_shards()
        return marked


def _may_unpin(call: _Call) -> bool:
    return torch.is_grad_enabled() and not call.recompute and not torch_private.functorch_is_active()


def _params_of(module: Any) -> list[Any]:
    is_leaf = module._modules and z3_leaf_module(module)
    own = module.parameters() if is_leaf else dict.values(module._parameters)
    params = [param for param in own if param is not None]
    if len(params) > 1 or module._external_params:
        by_id = {param.ds_id: param for param in (*params, *module._external_params.values())}
        return [by_id[ds_id] for ds_id in sorted(by_id)]
    return params


def _pass_to_caller(module: Any, param: Any) -> None:
    """``module`` returned a weight, which must stay gathered for whoever called it."""
    callers = parameter_offload.FWD_MODULE_STACK
    if not any(id(param) in caller._external_params for caller in callers):
        param.is_external_param = True
        register_external_parameter(callers[-1], param)
        module._external_params.pop(id(param), None)
        param.all_gather()


def _unknown_output(value: object) -> str:
    return f"ZeRO-3 can't find tensors in a module's output of type {type(value)}, so backward may miss its weights."
