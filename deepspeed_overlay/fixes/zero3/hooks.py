# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The forward hooks that fetch a ZeRO-3 module's weights before its call, and release them afterwards.

They stand in for DeepSpeed's four hooks per module, which cost more host time than a small layer takes on the device.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.partition_parameters import register_external_parameter
from deepspeed.utils import z3_leaf_module
from torch.utils.hooks import RemovableHandle

from ..common import torch_private, upstream_state
from ..common.activity import Activity
from ..common.backward_marks import mark
from ..common.sharded_params import is_gathered
from ..common.upstream_types import Zero3Param
from ..guards.backward_hooks import discount_hooks
from .calls import BackwardCalls, Call, mark_inputs, mark_outputs, new_call_id, params_of
from .coordinator import Coordinator
from .inner_hooks import InnerHooks
from .linear import is_plain_linear
from .metadata import MetadataExchange
from .param_group import GroupFinder
from .phases import Phases
from .plan.exec_order import Kind
from .plan.planner import Phase
from .position import Position
from .release_policy import ReleasePolicy
from .released_reads import explain
from .saved_views import unpin_saved_views, view_finder

_mark_without_callback = functools.partial(mark, callback=None)


class _ForwardCall(NamedTuple):
    """A call whose forward is running, with its module. The call itself must not hold that, since a graph holds it."""

    module: Any
    call: Call


class _MemberCall(NamedTuple):
    """The call of a group's member that has kept its hooks, while its forward runs."""

    module: Any
    reached: Callable[[], None] | None
    is_linear: bool


class ModuleHooks:
    """The forward hooks of one ZeRO-3 model, and the calls of its modules whose forward is running."""

    def __init__(
        self,
        model: Any,
        phases: Phases,
        position: Position,
        policy: ReleasePolicy,
        coordinator: Coordinator,
        groups: GroupFinder,
        metadata: MetadataExchange,
        backward_calls: BackwardCalls,
        inner_hooks: InnerHooks,
    ) -> None:
        self.phases = phases
        self._model = model  # whoever keeps a part of the model keeps the engine that gathers for it
        self._position, self._policy, self._coordinator = position, policy, coordinator
        self._groups, self._metadata, self._backward_calls = groups, metadata, backward_calls
        self._inner_hooks = inner_hooks
        self._in_forward: list[_ForwardCall] = []  # the outermost first
        self._members_in_forward: list[_MemberCall] = []
        for param in model.parameters():
            param.ds_module_hooks = weakref.ref(self)  # a weight doesn't keep its engine
            param.ds_keeps_stock_bits = inner_hooks.keeps_stock_bits

    def register(self, root: Any) -> list[RemovableHandle]:
        """Hooks ``root`` and the modules under it."""
        before, after = torch_private.never_compiled(self._before), torch_private.never_compiled(self._after)
        handles, seen, todo = [], set(), [root]
        while todo:
            module = todo.pop()
            if module not in seen:
                seen.add(module)
                handles += [
                    module.register_forward_pre_hook(before),
                    module.register_forward_hook(after, always_call=True),
                ]
                self._inner_hooks.add(module, *handles[-2:])
                todo.extend([] if z3_leaf_module(module) else module.children())
        return handles

    @torch.compiler.disable
    def begin_engine_forward(self, is_whole_step: bool) -> None:
        """Ends the calls that a ``KeyboardInterrupt`` has left, for which torch runs no hook.

        The model's own hooks can't do that, since the model may call itself.
        """
        while self._in_forward:
            call = self._pop_call()
            self._policy.release(call.params, call.id)
        self._members_in_forward.clear()
        self.phases.begin_engine_forward(is_whole_step)

    def begin_pass(self) -> None:
        calls_itself = self._in_forward and self._position.phase is not None
        if not calls_itself and not torch_private.in_backward():  # else checkpointing is recomputing the whole model
            self._backward_calls.end_all()
            self.phases.begin_pass()

    def end_backward(self) -> None:
        self._backward_calls.end_all()
        self.phases.end_backward()

    def release_all(self) -> None:
        self.resume_inner_hooks()
        self._backward_calls.end_all()
        self.phases.release_all()

    def resume_inner_hooks(self) -> None:
        self._inner_hooks.resume_all()

    def activity(self) -> Activity | None:
        """For the stall report. Its thread takes slices, since the lists may change meanwhile."""
        phase = self._metadata.waiting_in if self._position.phase is None else self._position.phase
        running = [call.module for calls in (self._in_forward, self._members_in_forward) for call in calls[-1:]]
        module = running[-1] if running else None
        if phase == Phase.BACKWARD:
            params = [param for call in list(self._backward_calls.open)[-1:] for param in call.params]
            return Activity("backward", module, params)
        if running or phase is not None:
            return Activity("step" if phase == Phase.STEP else "forward", module)
        return None

    def view_finder_of(
        self, modules: Sequence[Any]
    ) -> Callable[[torch.Tensor], Callable[[], torch.Tensor] | None] | None:
        """For a module whose forward is running, and then those inside it. None unless one group has all weights."""
        module, *parts = modules
        if not self._in_forward or self._in_forward[-1].module is not module:
            return None
        if (call := self._in_forward[-1].call).group is None or not call.inputs:
            return None
        with_weights = (part for part in parts if part._parameters)
        return view_finder(call.params) if all(id(part) in call.group.members for part in with_weights) else None

    def fetch_looked_up(self, param: Zero3Param) -> bool:
        """Fetches a weight for the running module that has looked it up. Returns False if that isn't needed."""
        if not self._in_forward:
            return False
        may_be_missing_elsewhere = self._coordinator.ranks_differ or param.ds_id in self._policy.of_skipped_modules
        if is_gathered(param) and (upstream_state.held_by_user(param) or not may_be_missing_elsewhere):
            return False
        module, call = self._in_forward[-1]
        register_external_parameter(module, param)
        self.phases.refetch([param], call.id)
        return True

    @contextlib.contextmanager
    def gathered(self, param: Zero3Param) -> Iterator[None]:
        """Has the weight gathered for a moment, outside the calls that it belongs to."""
        call_id = new_call_id()
        self._backward_calls.refetch([param], call_id)
        try:
            yield
        finally:
            self._backward_calls.release([param], call_id)

    def _before(self, module: Any, args: tuple[Any, ...]) -> Any:
        root = self._in_forward[-1].call if self._in_forward else None
        if root is None and self._backward_calls.open and torch_private.in_backward():  # a checkpoint inside that call
            root = next(reversed(self._backward_calls.open))
        if root is not None and root.group is not None:
            member = root.group.members.get(id(module))
            if member is not None and member.external_count == len(module._external_params):
                return self._before_member(root, module, member.params, args)
            if root.group is self._groups.groups.get(module) and self._is_recomputed_for(root):
                return self._before_member(root, module, root.params, args)
        call = Call(self._backward_calls, module, self._groups.groups.get(module))
        if not self._in_forward and not call.is_recomputed and module is not self._model:  # which begins a pass
            self.phases.begin_call(module)
        self._in_forward.append(_ForwardCall(module, call))
        parameter_offload.FWD_MODULE_STACK.append(module)  # where DeepSpeed registers the external weights it finds
        if call.params:
            self.phases.fetch(call.params, call.id, Kind.RECOMPUTE if call.is_recomputed else Kind.FORWARD)
        if call.group is not None:
            self._inner_hooks.suspend(call.group, call.id, backward_may_bypass_root=_graph_keeps_what_it_saves())
        return mark_inputs(args, call.mark_input)

    def _is_recomputed_for(self, root: Call) -> bool:
        """Whether checkpointing calls a root again in that root's own backward, which holds the group already."""
        return (
            not self._in_forward
            and root.backward_id == torch_private.backward_id()
            and torch_private.only_saves_tensors()
        )

    def _before_member(self, root: Call, module: Any, params: list[Zero3Param], args: tuple[Any, ...]) -> Any:
        """Sees to it that the member's weights are still there. See Note [No hooks inside a group]."""
        if params:
            root.ensure_readable(params)
        if torch_private.only_saves_tensors():  # so its graph is never run
            return None
        is_linear = bool(params) and is_plain_linear(module)
        reached = functools.partial(root.member_reached, params) if params else None
        self._members_in_forward.append(_MemberCall(module, reached, is_linear))
        uses_input_once = is_linear and torch_private.count_hooks_before(module) == 1  # so a node would change no sum
        needs_node = self._inner_hooks.keeps_stock_bits and not uses_input_once
        return mark_inputs(args, _mark_without_callback) if needs_node else None

    def _after(self, module: Any, args: tuple[Any, ...], output: Any) -> Any:
        """torch also runs this hook when the module, or an earlier hook, has raised."""
        if not self._in_forward or self._in_forward[-1].module is not module:
            return self._after_member(module, output)
        call = self._pop_call()
        error = sys.exc_info()[1] if output is None else None
        if error is not None:
            explain(error)
        if module._external_params:
            call.params = params_of(module, call.group)  # it may have found more
        has_input_gradients = call.inputs > 0 and torch.is_grad_enabled()
        if self.phases.is_finding_groups:
            callers = {outer.module: outer.call.stream == call.stream for outer in self._in_forward}
            self._groups.note_call(module, params_of(module), callers, has_input_gradients)
        marked, outputs = mark_outputs(output, call.output_reached if call.params else None, call.is_linear)
        for value in outputs or getattr(output, "__dict__", {}).values():
            param = value if hasattr(value, "ds_id") else getattr(value, "ds_param_alias", None)
            if isinstance(param, torch.Tensor):
                self._keep_for_caller(module, param)  # type: ignore[arg-type]
        if call.params:
            self._unpin_saved_views(call, outputs)
            self._policy.release(call.params, call.id, call.is_recomputed)
        if torch_private.has_backward_hooks(module):  # a leaf's, for which torch hooks the inputs and the outputs
            discount_hooks(has_input_gradients + any(tensor.requires_grad for tensor in outputs))
        if not self._in_forward and not call.is_recomputed:
            self.phases.end_call(module, has_raised=error is not None)
        return marked

    def _after_member(self, module: Any, output: Any) -> Any:
        if not self._members_in_forward or self._members_in_forward[-1].module is not module:
            return None
        _, reached, is_linear = self._members_in_forward.pop()
        return mark_outputs(output, reached, is_linear)[0]

    def _pop_call(self) -> Call:
        call = self._in_forward.pop().call
        self._inner_hooks.resume(call.id)
        call.id_at_return = new_call_id()
        parameter_offload.FWD_MODULE_STACK.pop()
        return call

    def _unpin_saved_views(self, call: Call, outputs: list[torch.Tensor]) -> None:
        if not call.is_recomputed and _graph_keeps_what_it_saves() and not torch_private.functorch_is_active():
            viewed = [param for param in call.params if not param.ds_persist and torch_private.has_views(param)]
            if unedited := [param for param in viewed if not self._policy.edits.is_edited(param)]:
                unpin_saved_views(unedited, outputs, call.first_node)

    def _keep_for_caller(self, module: Any, param: Zero3Param) -> None:
        """``module`` has returned a weight, which must stay gathered for whoever called it."""
        callers = parameter_offload.FWD_MODULE_STACK
        if not any(id(param) in caller._external_params for caller in callers):
            param.is_external_param = True
            register_external_parameter(callers[-1], param)
            module._external_params.pop(id(param), None)
            if not is_gathered(param):
                with self.gathered(param):
                    pass  # an external weight isn't released


def _graph_keeps_what_it_saves() -> bool:
    return torch.is_grad_enabled() and not torch_private.is_checkpointing()
