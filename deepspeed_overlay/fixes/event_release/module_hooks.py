# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The hooks that tell a ``GatherSchedule`` when each module runs, forward and backward.

They stand in for DeepSpeed's four hooks per module, which cost more host time than a small layer takes on the device.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.partition_parameters import register_external_parameter
from deepspeed.utils import z3_leaf_module

from ..common import torch_private, upstream_state
from ..common.backward_marks import mark
from ..common.hook_watch import discount_hooks
from ..common.stall_watch import Activity
from .calls import Call, mark_inputs, mark_outputs, new_user, params_of
from .gradients import GradientRelease
from .itinerary import Kind
from .lean_linear import is_plain_linear
from .released_reads import explain
from .route import Place
from .saved_views import unpin_saved_views
from .schedule import GatherSchedule
from .weight_states import is_gathered

_plain_mark = functools.partial(mark, callback=None)


class _MemberCall(NamedTuple):
    """A call of a module inside a group, while its forward runs."""

    module: Any
    reached: Callable[[], None] | None
    linear: bool


class ModuleHooks:
    """The forward hooks of one ZeRO-3 model, and the calls of its modules that are under way."""

    def __init__(self, model: Any, schedule: GatherSchedule, gradients: GradientRelease | None) -> None:
        self.schedule = schedule
        self._model = model  # whoever keeps a part of the model keeps the engine that gathers for it
        self._gradients = gradients
        self.in_backward: dict[Call, None] = {}
        self.lock = threading.RLock()  # autograd has a thread per device
        self._in_forward: list[tuple[Any, Call]] = []
        self._innermost: Call | None = None  # the last of those
        self._in_members: list[_MemberCall] = []
        self._trains_in_eval_mode = False
        for param in model.parameters():
            param.ds_hooks = weakref.ref(self)  # a weight doesn't keep its engine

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
        calls_itself = self._in_forward and self.schedule.convoy.place is not None
        if not calls_itself and not torch_private.in_backward():  # else checkpointing is recomputing the whole model
            self._end_calls_in_backward()
            self._trains_in_eval_mode &= not self._model.training
            in_training_mode = self._model.training or self._trains_in_eval_mode
            self.schedule.begin_pass(evaluating=not (torch.is_grad_enabled() and in_training_mode))

    def at_module_edge(self) -> None:
        """A module's backward begins or ends."""
        if self.schedule.copies.evaluating:
            self._trains_in_eval_mode = not self._model.training
            self.schedule.copies.begin_backward()
        if self._gradients is not None and self._gradients.arrived:
            self._gradients.at_module_edge()

    def end_backward(self) -> None:
        self._end_calls_in_backward()
        self.schedule.end_backward()
        if self.schedule.convoy.place is None:
            self.schedule.copies.release_idle()
        self._measure()

    def begin_step(self, optimizer: Any) -> None:
        self.schedule.begin_step(optimizer)

    def end_step(self) -> None:
        self.schedule.gather_persistent()
        if self.schedule.parking is not None:
            self.schedule.parking.budget.end_step()

    def _measure(self) -> None:
        if self.schedule.parking is not None:
            self.schedule.parking.budget.measure()

    def release_all(self) -> None:
        self._end_calls_in_backward()
        self.schedule.forget_copies()

    def activity(self) -> Activity | None:
        """For the stall report, whose thread copies what may change."""
        convoy = self.schedule.convoy
        place = convoy.rounds.meetings.waits_at if convoy.place is None else convoy.place
        forwards = [*(module for module, _ in self._in_forward[-1:]), *(call.module for call in self._in_members[-1:])]
        if place == Place.BACKWARD:
            params = [param for call in list(self.in_backward)[-1:] for param in call.params]
            return Activity("backward", forwards[-1] if forwards else None, params)
        if forwards or place is not None:
            return Activity("step" if place == Place.STEP else "forward", forwards[-1] if forwards else None)
        return None

    def lend_if_needed(self, param: Any) -> bool:
        """Gives a weight to the module that has looked it up, unless it is sure to be there. Says if it did."""
        by_chance = self.schedule.convoy.is_uneven or param.ds_id in self.schedule.copies.passed_by
        if self._innermost is None or (is_gathered(param) and (upstream_state.held_by_user(param) or not by_chance)):
            return False
        register_external_parameter(self._in_forward[-1][0], param)
        self.schedule.regain([param], self._innermost.user)
        return True

    @contextlib.contextmanager
    def lend(self, param: Any) -> Iterator[None]:
        """Has ``param`` gathered for a moment, outside the calls that it belongs to."""
        user = new_user()
        with self.lock:
            self.schedule.regain([param], user)
        try:
            yield
        finally:
            with self.lock:
                self.schedule.copies.release([param], user)

    def _pass_to_caller(self, module: Any, param: Any) -> None:
        """``module`` returned a weight, which must stay gathered for whoever called it."""
        callers = parameter_offload.FWD_MODULE_STACK
        if not any(id(param) in caller._external_params for caller in callers):
            param.is_external_param = True
            register_external_parameter(callers[-1], param)
            module._external_params.pop(id(param), None)
            if not is_gathered(param):
                with self.lend(param):
                    pass  # it stays

    def _end_calls_in_backward(self) -> None:
        """Release for the calls whose inputs got no gradient, and for those of a backward that raised."""
        while self.in_backward:
            call, _ = self.in_backward.popitem()
            self.schedule.copies.release(call.params, call.user)

    @torch.compiler.disable
    def begin_engine_forward(self, is_whole_step: bool) -> None:
        """No hook runs for a ``KeyboardInterrupt``. The model may call itself, so its own hooks can't tell."""
        while self._in_forward:
            call = self._pop_call()
            self.schedule.copies.release(call.params, call.user)
        self._in_members.clear()
        if self._gradients is not None:
            self._gradients.hooks.begin_forward()
            # With accumulation a later micro-batch has the partition at the peak anyway.
            if is_whole_step and torch.is_grad_enabled() and not self.schedule.convoy.keeps_model:
                self._gradients.partition.drop()

    def _before(self, module: Any, args: tuple[Any, ...]) -> Any:
        head = self._innermost
        if head is None and self.in_backward and torch_private.in_backward():  # a checkpoint inside that call
            head = next(reversed(self.in_backward))
        if head is not None and head.group is not None:
            member = head.group.members.get(id(module))
            if member is not None and member.borrowed == len(module._external_params):
                return self._before_member(head, module, member.params, args)
        call = Call(self, module, self.schedule.groups.groups.get(module))
        if not self._in_forward and not call.recompute and module is not self._model:  # it begins no pass
            self.schedule.begin_call(module)
        self._in_forward.append((module, call))
        self._innermost = call
        parameter_offload.FWD_MODULE_STACK.append(module)  # where DeepSpeed registers the external weights it finds
        if call.params:
            is_plain = not call.recompute and (call.linear or type(module) is torch.nn.Embedding)
            self.schedule.acquire(call.params, call.user, Kind.RECOMPUTE if call.recompute else Kind.FORWARD, is_plain)
        return mark_inputs(args, call.mark_input)

    def _before_member(self, head: Call, module: Any, params: list[Any], args: tuple[Any, ...]) -> Any:
        """See Note [Groups]."""
        if params:
            head.keep_hold_of(params)
        if torch_private.only_saves_tensors():  # so its graph is never run
            return None
        linear = bool(params) and is_plain_linear(module)
        uses_input_once = linear and torch_private.count_hooks_before(module) == 1  # so a mark would regroup no sum
        reached = functools.partial(head.member_reached, params) if params else None
        self._in_members.append(_MemberCall(module, reached, linear))
        return None if uses_input_once else mark_inputs(args, _plain_mark)

    def _after_member(self, output: Any) -> Any:
        _, reached, linear = self._in_members.pop()
        return mark_outputs(output, reached, linear)[0]

    def _pop_call(self) -> Call:
        _, call = self._in_forward.pop()
        call.end_forward()
        self._innermost = self._in_forward[-1][1] if self._in_forward else None
        parameter_offload.FWD_MODULE_STACK.pop()
        return call

    def _after(self, module: Any, args: tuple[Any, ...], output: Any) -> Any:
        """Also runs when the module, or an earlier hook, has raised."""
        if not self._in_forward or self._in_forward[-1][0] is not module:
            return self._after_member(output) if self._in_members and self._in_members[-1].module is module else None
        call = self._pop_call()
        error = sys.exc_info()[1] if output is None else None
        if error is not None:
            explain(error)
        if module._external_params:
            call.params = params_of(module, call.group)  # it may have found more
        if self.schedule.is_learning:
            callers = (caller for caller, _ in self._in_forward)
            self.schedule.groups.note_call(
                module, params_of(module), callers, call.inputs > 0 and torch.is_grad_enabled()
            )
        marked, outputs = mark_outputs(output, call.output_reached if call.params else None, call.linear)
        for value in outputs or getattr(output, "__dict__", {}).values():
            param = value if hasattr(value, "ds_id") else getattr(value, "ds_param_alias", None)
            if isinstance(param, torch.Tensor):
                self._pass_to_caller(module, param)
        if call.params:
            if torch.is_grad_enabled() and not call.recompute and not torch_private.functorch_is_active():
                pinned = [p for p in call.params if not p.ds_persist and torch_private.has_views(p)]
                if pinned := [p for p in pinned if not self.schedule.copies.edits.is_edited(p)]:
                    unpin_saved_views(pinned, outputs, call.first_node)
            self.schedule.copies.release(call.params, call.user, call.recompute)
        if torch_private.has_backward_hooks(module):  # a leaf's, for which torch hooks the inputs and the outputs
            discount_hooks((call.inputs > 0 and torch.is_grad_enabled()) + any(t.requires_grad for t in outputs))
        if not self._in_forward and not call.recompute:
            self.schedule.end_call(module, has_raised=error is not None)
            self._measure()
        return marked
