# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Takes ZeRO-1/2 gradients from backward, in place of DeepSpeed's buckets, and gives DeepSpeed the reduced ones."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..common import torch_private, upstream_state
from ..common.activity import Activity
from ..common.engine_log import report
from ..guards.backward_hooks import HookWatch
from .accumulation import AccumulatedGradients
from .bucket_sender import BucketSender
from .buckets import Weight
from .hook_agreement import HookAgreement
from .scheduler import BucketScheduler
from .visible_gradients import VisibleGradients

if TYPE_CHECKING:  # the reducer works without these, and the patch series adds them later
    from .deferred import DeferredReductions
    from .speculative import Speculation

_reducers: "weakref.WeakSet[Reducer]" = weakref.WeakSet()


class Reducer:
    """The reducer of one ZeRO-1/2 optimizer, as DeepSpeed's gradient hooks and its epilogue see it."""

    def __init__(
        self,
        engine: Any,
        optimizer: Any,
        weights: Sequence[Weight],
        scheduler: BucketScheduler,
        sender: BucketSender,
        accumulated: AccumulatedGradients,
        deferred: "DeferredReductions | None" = None,
        speculation: "Speculation | None" = None,
    ) -> None:
        self.hooks = HookWatch(engine, optimizer)
        self.host_copies = accumulated.host_copies
        self._engine = engine
        self._optimizer = optimizer
        self._weights = {id(weight.param): weight for weight in weights}
        self._scheduler = scheduler
        self._sender = sender
        self._accumulated = accumulated
        self._deferred = deferred
        self._speculation = speculation
        self._visible = VisibleGradients(optimizer, accumulated, scheduler)
        self._hook_agreement = HookAgreement(sender)
        self._stock_reduces_in_backward = bool(optimizer.partition_gradients or optimizer.overlap_comm)
        # Of the backward that is running.
        self._has_agreed_on_hooks = False
        self._arrived: set[Weight] = set()
        self._was_interrupted = False  # whether a forward has begun before it ended
        # For the stall report.
        self._phase, self._micro_batch = "", 0
        self._latest_param: torch.nn.Parameter | None = None
        _reducers.add(self)

    def activity(self) -> Activity | None:
        if self._micro_batch != self._engine.micro_steps:  # ZeRO-1 hears only of the end of a step's last backward
            return None
        if self._latest_param is not None:
            return Activity("backward", params=[self._latest_param])
        return Activity(self._phase) if self._phase else None

    @torch.compiler.disable
    def begin_forward(self) -> None:
        self._phase, self._latest_param = "forward" if torch.is_grad_enabled() else "", None
        self._micro_batch = self._engine.micro_steps
        self._was_interrupted |= bool(self._arrived) and not torch_private.in_backward()
        self.hooks.begin_forward()
        if self._speculation is not None:
            self._speculation.begin_forward()

    def note_gradient(self, param: torch.nn.Parameter) -> None:
        """Call as any gradient arrives. See Note [Speculative reductions]."""
        speculation, self._latest_param = self._speculation, param
        if speculation is not None and (weight := self._if_ready(param)) is not None and speculation.may_send(weight):
            hooks_may_look = self._prepare_to_send()
            if hooks_may_look:
                speculation.note_hooks()
            else:
                speculation.note_sent(weight)
                self.hooks.unforeseen.watch(param)
                self._send(weight)

    def add(self, param: torch.nn.Parameter) -> None:
        """Call where DeepSpeed would put the gradient in a bucket."""
        self._latest_param = param
        if self._speculation is not None or (weight := self._if_ready(param)) is None:
            return
        only_at_boundary = self._stock_reduces_in_backward and not self._optimizer.partition_gradients
        if not self._arrived and (self._optimizer.cpu_offload or only_at_boundary):
            # The engine tells the optimizer this only if backward passes through the engine's own outputs.
            is_last = self._engine.is_gradient_accumulation_boundary()
            upstream_state.mark_boundary(self._optimizer, is_last)
            if (update := getattr(self._optimizer, "offloaded_update", None)) is not None:
                update.gradients.begin_zero12_backward()
            if only_at_boundary and not is_last:
                return
        hooks_may_look = self._prepare_to_send()
        stays_visible = hooks_may_look and self._stock_reduces_in_backward
        if weight in self._arrived and (stays_visible or self._was_interrupted):
            raise AssertionError(
                f"The gradient of {self._optimizer.param_names.get(param, 'a weight')} has already been reduced. "
                "ZeRO-1/2 can't take another after a backward that raised. If the script has hooks on gradients, it "
                "can't take one from a second reentrant checkpoint either: pass use_reentrant=False. If the script "
                "accumulates by no_sync(), remove overlap_comm or set gradient_accumulation_steps."
            )
        if stays_visible:
            self._arrived.add(weight)
            self._visible.add(weight, self._take)
        else:
            self._send(weight)
            self.hooks.unforeseen.watch(param)

    def before_request(self, param: torch.nn.Parameter) -> None:
        """The script is about to get or set a reduced gradient, which may be another optimizer's."""
        if id(param) in self._weights:
            self.hooks.check_request()
            if self.host_copies is not None:
                self.host_copies.wait()

    def begin_epilogue(self) -> None:
        """Call before DeepSpeed's epilogue looks at any gradient. See Note [Unforeseen reads]."""
        if self.hooks.unforeseen.clear() and self._speculation is not None:
            self._speculation.note_hooks()

    def end_backward(self, epilogue: Callable[[], None]) -> None:
        """``epilogue`` is DeepSpeed's, which takes the reduced gradients. See Note [Deferred reductions]."""
        self._phase, self._latest_param = "backward", None
        try:
            self._end_backward(epilogue)
        finally:
            self._phase = ""

    def end_accumulation(self, epilogue: Callable[[], None]) -> None:
        """For a step that no backward knew to be coming."""
        if _nothing_reads_gradients_yet(self._optimizer):
            self._hand_to_deepspeed(epilogue)

    def _end_backward(self, epilogue: Callable[[], None]) -> None:
        optimizer = self._optimizer
        optimizer.setup_buckets()  # it counts the backwards, and this one may have reached no weight
        self.begin_epilogue()
        speculation_failed = self._speculation is not None and self._speculation.has_failed()
        if not self._arrived:
            self._prepare_to_send()
        self._send_the_rest(speculation_failed)
        if not _nothing_reads_gradients_yet(optimizer):
            self._hand_to_deepspeed(epilogue)
            return
        if self._deferred is None or self._scheduler.is_on_demand:
            self._finish_reductions()
        elif self._sender.order_before_the_script() and not self.hooks.may_look:
            self._deferred.end_backward()
        else:  # this rank may be alone in waiting, so its unplanned gradients go with the next backward's, like theirs
            self._sender.drain()
            self._visible.end_backward()
        optimizer._release_ipg_buffers()
        optimizer._clear_param_grad_only()

    def _if_ready(self, param: torch.nn.Parameter) -> Weight | None:
        ready = getattr(param, "ds_grad_is_ready", True)
        gradient = self._optimizer.get_gradient_for_reduction(param)
        return self._weights.get(id(param)) if ready and gradient is not None else None

    def _prepare_to_send(self) -> bool:
        """Finishes the previous backward, and returns whether the script's hooks may look at this one's gradients.

        Every rank calls this in every backward, before it sends a gradient.
        """
        self._scheduler.finish_backward()
        if not self._stock_reduces_in_backward and self._speculation is None:
            return False
        if not self._has_agreed_on_hooks:
            has_hooks = self.hooks.has_hooks()
            on_demand = self._hook_agreement.reduces_on_demand(has_hooks, self._scheduler.backward_communicates)
            self._has_agreed_on_hooks = True
            self._scheduler.is_on_demand |= on_demand and self._stock_reduces_in_backward
            self.hooks.begin_backward(on_demand or has_hooks)
        return self.hooks.gradient_arrived()

    def _send(self, weight: Weight) -> None:
        self._take(weight)
        self._scheduler.send_due()

    def _take(self, weight: Weight) -> None:
        gradient = self._optimizer.get_gradient_for_reduction(weight.param)
        self._arrived.add(weight)
        owns_gradient = self._speculation is None
        if gradient is not None:  # else a hook has dropped it
            self._scheduler.put(weight, self._sender.copy_of(weight, gradient, may_overwrite=owns_gradient))
        if owns_gradient:
            self._optimizer.clear_grad_attribute(weight.param)

    def _send_the_rest(self, speculation_failed: bool = False) -> None:
        self._visible.take_the_rest(self._take)
        # Some gradients are from earlier micro-batches alone, or were set by the script.
        for weight in (*(self._speculation.arrival_order if self._speculation else ()), *self._weights.values()):
            if weight not in self._arrived and self._if_ready(weight.param) is not None:
                self._send(weight)
        self._scheduler.end_backward(speculation_failed)
        self._arrived.clear()
        self._has_agreed_on_hooks = self._was_interrupted = False

    def _finish_reductions(self) -> None:
        speculation_failed = self._scheduler.finish_backward()
        if speculation_failed:  # Note [Speculative reductions]
            report(
                self._engine, "reduces after backward, as stock does: sooner could change this job's result or peak"
            )
            self._sender.drain()
            self._accumulated.discard()
            self._speculation = None
            self._send_the_rest()
            self._scheduler.finish_backward()
        self._sender.drain()
        self._visible.end_backward()

    def _hand_to_deepspeed(self, epilogue: Callable[[], None]) -> None:
        self._finish_reductions()
        self._accumulated.hand_to_deepspeed()
        epilogue()
        self._optimizer._wait_for_offload_copies()  # safe_get_full_grad reads them from the host
        if (update := getattr(self._optimizer, "offloaded_update", None)) is not None:
            update.gradients.end_zero12_backward()


def before_gradient_request(param: torch.nn.Parameter) -> None:
    """Call where ``safe_get_full_grad`` and its kin reach for a ZeRO-1/2 weight's reduced gradient."""
    for reducer in _reducers:
        reducer.before_request(param)


def _nothing_reads_gradients_yet(optimizer: Any) -> bool:
    """Whether this is the middle of a ZeRO-2 step whose gradients only we hold. All ranks get the same answer."""
    return not (
        upstream_state.at_boundary(optimizer)
        or upstream_state.SHOWS_GRADIENTS_MID_STEP
        or optimizer.cpu_offload
        or optimizer.use_separate_grad_accum
        or not optimizer.partition_gradients
        or any(gradients is not None for gradients in optimizer.averaged_gradients.values())
    )
