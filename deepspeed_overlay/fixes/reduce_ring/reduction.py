# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Takes ZeRO-1/2 gradients from backward, in place of DeepSpeed's buckets, and gives DeepSpeed their sums.

Note [Tail]
    Between the micro-batches of a ZeRO-2 step nothing reads the running sum. So the last reductions, and the census
    after them, run under the next forward. Wherever a reader could see a gradient, backward ends by waiting for them.

Note [Sent on trial]
    Without ``overlap_comm``, ZeRO-1 reads the gradients only when backward has ended. Until then a script may add to
    one, or drop them all and try again. So we send copies, and leave the gradients alone. If one has changed on any
    rank by the end, all ranks send them afresh, and don't send early again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..common import torch_private, upstream_state
from ..common.hook_watch import HookWatch
from .buckets import Weight
from .in_sight import InSight
from .sender import Sender
from .sums import Sums
from .tail import Tail
from .wire import Wire


class RingReduction:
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
        on_trial: bool,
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
        self._in_sight = InSight(optimizer, sums, self._take, sender.send_all)
        self._arrived: dict[Weight, int] = {}  # in this backward, with the gradient's version
        self._on_trial = on_trial  # Note [Sent on trial]
        self._spoiled = self._forward_ran = False

    @torch.compiler.disable
    def begin_forward(self) -> None:
        self._forward_ran |= torch.is_grad_enabled()
        self.hooks.begin_forward()

    def glimpse(self, param: Any) -> None:
        """Call with every gradient. Another engine may share the model, and have run this backward."""
        if self._on_trial and self._forward_ran and upstream_state.at_boundary(self._optimizer):
            reduces = self._engine.enable_backward_allreduce and not self._engine.inside_no_sync_ctxt
            if reduces and (weight := self._if_ready(param)) is not None:
                if self._is_watched():
                    self._spoiled |= bool(self._arrived)
                elif weight not in self._arrived:
                    self._send(weight)
                else:
                    self._spoiled = True

    def add(self, param: Any) -> None:
        """Call where DeepSpeed would put the gradient in a bucket."""
        if (weight := self._if_ready(param)) is None or (self._on_trial and weight in self._arrived):
            return
        if weight in self._arrived:
            raise AssertionError(
                f"The gradient of {self._optimizer.param_names.get(param, 'a weight')} has already been reduced in "
                "this backward. ZeRO-1/2 can't take two, as from reentrant checkpoints that share a weight, or after "
                "a backward that raised."
            )
        if self._is_watched() and self._takes_in_backward:
            self._arrived[weight] = 0
            self._in_sight.add(weight)
        else:
            self._send(weight)

    def end_backward(self, epilogue: Callable[[], None]) -> None:
        """``epilogue`` is DeepSpeed's, which adds the reduced gradients to its own sums. See Note [Tail]."""
        optimizer = self._optimizer
        optimizer.setup_buckets()  # it counts the backwards, and this one may have reached no weight
        if not self._arrived:
            self._is_watched()
        self._close()
        if not _sum_is_private(optimizer):
            self._finish(epilogue)
            return
        if self._tail is None or self._sender.in_rounds:
            self._settle()
        else:
            self._tail.carry_over()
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
        if not (self._takes_in_backward or self._on_trial):
            return False
        watched = self.hooks.gradient_arrived(self._sender.position)
        if watched and self._takes_in_backward:
            self._sender.in_rounds = True
        return watched

    def _send(self, weight: Weight) -> None:
        self._take(weight)
        self._sender.send_due()

    def _take(self, weight: Weight) -> None:
        gradient = self._optimizer.get_gradient_for_reduction(weight.param)
        self._arrived[weight] = -1 if gradient is None else torch_private.version_of(gradient)
        if gradient is not None:  # else a hook has dropped it
            self._sender.put(weight, self._wire.piece_of(weight, gradient, may_overwrite=not self._on_trial))
        if not self._on_trial:
            self._optimizer.clear_grad_attribute(weight.param)

    def _close(self) -> None:
        self._in_sight.take_the_rest()
        if not self._optimizer.partition_gradients:  # some may be from earlier micro-batches alone
            for weight in self._weights.values():
                if weight not in self._arrived and self._if_ready(weight.param) is not None:
                    self._send(weight)
        self._sender.close(objects=self._on_trial and (self._spoiled or any(map(self._has_changed, self._arrived))))
        self._arrived.clear()
        self._forward_ran = False

    def _has_changed(self, weight: Weight) -> bool:
        gradient = weight.param.grad
        return gradient is None or torch_private.version_of(gradient) != self._arrived[weight]

    def _settle(self) -> None:
        if self._sender.settle():  # Note [Sent on trial]
            self._wire.drain()
            self._sums.discard()
            self._on_trial = False
            self._close()
            self._sender.settle()
        self._wire.drain()
        self._in_sight.end_backward()

    def _finish(self, epilogue: Callable[[], None]) -> None:
        self._settle()
        if self._takes_in_backward or self._on_trial:
            self.hooks.poll()
        self._sums.hand_over()
        epilogue()
        for weight in self._weights.values() if self._optimizer.use_grad_accum_attribute else ():
            weight.param.grad_accum = None  # or a further backward would send the sum again
        self._optimizer._wait_for_offload_copies()  # safe_get_full_grad reads them from the host


def _sum_is_private(optimizer: Any) -> bool:
    """The same on every rank."""
    return not (
        upstream_state.at_boundary(optimizer)
        or optimizer.cpu_offload
        or optimizer.use_separate_grad_accum
        or not optimizer.partition_gradients
        or any(gradients is not None for gradients in optimizer.averaged_gradients.values())
    )
