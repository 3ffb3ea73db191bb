# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Takes ZeRO-1/2 gradients from backward, in place of DeepSpeed's buckets, and gives DeepSpeed their sums.

Note [Tail]
    Between the micro-batches of a ZeRO-2 step nothing reads the running sum. So the last reductions, and the census
    after them, run under the next forward. Wherever a reader could see a gradient, backward ends by waiting for them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..common import torch_private, upstream_state
from ..common.engine_log import report
from ..common.hook_watch import HookWatch
from ..common.stall_watch import Activity
from .buckets import Weight
from .hook_poll import HookPoll
from .in_sight import InSight
from .sender import Sender
from .sums import Sums
from .tail import Tail
from .trial import Trial
from .wire import Wire


class RingReduction:
    """The reducer of one ZeRO-1/2 optimizer, as DeepSpeed's hooks and epilogue see it."""

    def __init__(
        self,
        engine: Any,
        optimizer: Any,
        weights: Sequence[Weight],
        sender: Sender,
        wire: Wire,
        sums: Sums,
        hooks: HookWatch,
        tail: Tail | None,
        trial: Trial | None,
    ) -> None:
        self.hooks = hooks
        self._engine = engine
        self._optimizer = optimizer
        self._weights = {id(weight.param): weight for weight in weights}
        self._sender = sender
        self._wire = wire
        self._sums = sums
        self._tail = tail
        self._takes_in_backward = bool(optimizer.partition_gradients or optimizer.overlap_comm)
        self._in_sight = InSight(optimizer, sums, self._take, sender.flush)
        self._hook_poll = HookPoll(wire)
        self._has_polled = False  # in this backward
        self._arrived: set[Weight] = set()  # in this backward
        self._was_interrupted = False  # whether a forward has begun before that backward ended
        self._trial = trial
        self._phase, self._micro_batch = "", 0
        self._latest: Any = None  # the weight whose gradient has come last in this backward

    def activity(self) -> Activity | None:
        if self._micro_batch != self._engine.micro_steps:  # ZeRO-1 hears only of the end of a step's last backward
            return None
        if self._latest is not None:
            return Activity("backward", params=[self._latest])
        return Activity(self._phase) if self._phase else None

    @torch.compiler.disable
    def begin_forward(self) -> None:
        self._phase, self._latest = "forward" * torch.is_grad_enabled(), None
        self._micro_batch = self._engine.micro_steps
        self._was_interrupted |= bool(self._arrived) and not torch_private.in_backward()
        self.hooks.begin_forward()
        if self._trial is not None:
            self._trial.begin_forward()

    def glimpse(self, param: Any) -> None:
        """Call with every gradient. See Note [Sent on trial]."""
        trial, self._latest = self._trial, param
        if trial is not None and (weight := self._if_ready(param)) is not None and trial.may_send(weight):
            if self._is_watched():
                trial.note_hooks()
            else:
                trial.note_sent(weight)
                self._send(weight)

    def add(self, param: Any) -> None:
        """Call where DeepSpeed would put the gradient in a bucket."""
        self._latest = param
        if self._trial is not None or (weight := self._if_ready(param)) is None:
            return
        only_at_boundary = self._takes_in_backward and not self._optimizer.partition_gradients
        if not self._arrived and (self._optimizer.cpu_offload or only_at_boundary):
            is_last = self._engine.is_gradient_accumulation_boundary()  # it says so only if backward reaches it
            upstream_state.mark_boundary(self._optimizer, is_last)
            if only_at_boundary and not is_last:
                return
        stays_in_sight = self._is_watched() and self._takes_in_backward
        if weight in self._arrived and (stays_in_sight or self._was_interrupted):
            raise AssertionError(
                f"The gradient of {self._optimizer.param_names.get(param, 'a weight')} has already been reduced. "
                "ZeRO-1/2 can't take another after a backward that raised. If the script has hooks on gradients, it "
                "can't take one from a second reentrant checkpoint either: pass use_reentrant=False."
            )
        if stays_in_sight:
            self._arrived.add(weight)
            self._in_sight.add(weight)
        else:
            self._send(weight)

    def end_backward(self, epilogue: Callable[[], None]) -> None:
        """``epilogue`` is DeepSpeed's, which adds the reduced gradients to its own sums. See Note [Tail]."""
        self._phase, self._latest = "backward", None
        try:
            self._end_backward(epilogue)
        finally:
            self._phase = ""

    def _end_backward(self, epilogue: Callable[[], None]) -> None:
        optimizer = self._optimizer
        optimizer.setup_buckets()  # it counts the backwards, and this one may have reached no weight
        failed = self._trial is not None and self._trial.has_failed()
        if not self._arrived:
            self._is_watched()
        self._close(failed)
        if not _sum_is_private(optimizer):
            self._finish(epilogue)
            return
        if self._tail is None or self._sender.in_rounds:
            self._settle()
        elif self._wire.order_before_the_script() and not self.hooks.on:
            self._tail.carry_over()
        else:  # this rank may be alone in waiting, so it leaves its strays for the next backward like the others
            self._wire.drain()
            self._in_sight.end_backward()
        optimizer._release_ipg_buffers()
        optimizer._clear_param_grad_only()

    def end_accumulation(self, epilogue: Callable[[], None]) -> None:
        """For a step that no backward knew to be coming."""
        if _sum_is_private(self._optimizer):
            self._finish(epilogue)

    def _if_ready(self, param: Any) -> Weight | None:
        ready = getattr(param, "ds_grad_is_ready", True)
        gradient = self._optimizer.get_gradient_for_reduction(param)
        return self._weights.get(id(param)) if ready and gradient is not None else None

    def _is_watched(self) -> bool:
        """Whether the script's hooks may look at gradients. Each rank asks in each backward, before it sends."""
        self._sender.settle()
        if not self._takes_in_backward and self._trial is None:
            return False
        if not self._has_polled:
            has_hooks = self.hooks.has_hooks()
            together = self._hook_poll.goes_in_rounds(has_hooks, self._sender.backward_communicates)
            self._has_polled = True
            self._sender.in_rounds |= together and self._takes_in_backward
            self.hooks.begin_backward(together or has_hooks)
        return self.hooks.gradient_arrived()

    def _send(self, weight: Weight) -> None:
        self._take(weight)
        self._sender.send_due()

    def _take(self, weight: Weight) -> None:
        gradient = self._optimizer.get_gradient_for_reduction(weight.param)
        self._arrived.add(weight)
        if gradient is not None:  # else a hook has dropped it
            self._sender.put(weight, self._wire.piece_of(weight, gradient, may_overwrite=self._trial is None))
        if self._trial is None:
            self._optimizer.clear_grad_attribute(weight.param)

    def _close(self, trial_failed: bool = False) -> None:
        self._in_sight.take_the_rest()
        # Some gradients are from earlier micro-batches alone, or were set by the script.
        for weight in (*(self._trial.order if self._trial else ()), *self._weights.values()):
            if weight not in self._arrived and self._if_ready(weight.param) is not None:
                self._send(weight)
        self._sender.close(objects=trial_failed)
        self._arrived.clear()
        self._has_polled = self._was_interrupted = False

    def _settle(self) -> None:
        if self._sender.settle():  # Note [Sent on trial]
            report(
                self._engine, "reduces after backward, as stock does: sooner could change this job's result or peak"
            )
            self._wire.drain()
            self._sums.discard()
            self._trial = None
            self._close()
            self._sender.settle()
        self._wire.drain()
        self._in_sight.end_backward()

    def _finish(self, epilogue: Callable[[], None]) -> None:
        self._settle()
        self._sums.hand_over()
        epilogue()
        self._optimizer._wait_for_offload_copies()  # safe_get_full_grad reads them from the host


def _sum_is_private(optimizer: Any) -> bool:
    """The same on every rank."""
    return not (
        upstream_state.at_boundary(optimizer)
        or upstream_state.SHOWS_RUNNING_SUM
        or optimizer.cpu_offload
        or optimizer.use_separate_grad_accum
        or not optimizer.partition_gradients
        or any(gradients is not None for gradients in optimizer.averaged_gradients.values())
    )
