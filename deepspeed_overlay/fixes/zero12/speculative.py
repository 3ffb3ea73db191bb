# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets ZeRO-1 reduce gradients under backward, though the config hasn't asked for overlap.

Note [Speculative reductions]
    Without ``overlap_comm``, ZeRO-1 reads the gradients only when backward has ended. Until then a script may add to
    one, replace it, or drop them all and try again. So we reduce copies, and leave the gradients alone. If a gradient
    has changed on any rank by the end of backward, all ranks reduce every gradient again, and speculate no more.

    The first step only observes. It rules speculation out if backward has collectives of its own, among which ours
    could fall differently on each rank, or if this rank's reduced gradients wouldn't fit under the peak.
"""

from typing import Any

import torch

from ..common import torch_private
from ..common.memory import allocated_bytes
from .buckets import Weight


class Speculation:
    """The record of which gradients were reduced early, and of whether any has changed since."""

    def __init__(self, engine: Any, reduced_bytes: int, bucket_bytes: int) -> None:
        """``reduced_bytes`` is the size of the reduced gradients that this rank keeps."""
        self.arrival_order: dict[Weight, None] = {}  # of the gradients in the first step
        self._engine = engine
        self._reduced_bytes, self._bucket_bytes = reduced_bytes, bucket_bytes
        self._is_observing = True
        self._collectives: int | None = None  # that this rank had begun at the previous gradient
        self._most_allocated = 0
        self._sent: dict[Weight, tuple[torch.Tensor, int]] = {}  # each gradient, with its version
        self._has_failed = self._forward_ran = False

    def begin_forward(self) -> None:
        self._collectives = None
        if torch.is_grad_enabled() and not torch_private.in_backward():
            self._forward_ran = True
            if self._sent:  # a backward has raised
                self._fail()

    def may_send(self, weight: Weight) -> bool:
        """Call as its gradient arrives. Another engine may share the model, and have run this backward."""
        engine = self._engine
        if weight in self._sent:
            self._fail()
        if self._has_failed or not self._forward_ran:
            return False
        if self._is_observing:
            self.arrival_order.pop(weight, None)
            self.arrival_order[weight] = None
            self._observe()
            return False
        reduces = engine.enable_backward_allreduce and not engine.inside_no_sync_ctxt
        return bool(reduces and engine.is_gradient_accumulation_boundary())

    def note_sent(self, weight: Weight) -> None:
        self._sent[weight] = weight.param.grad, torch_private.version_of(weight.param.grad)

    def note_hooks(self) -> None:
        """The script's hooks may write to a gradient through ``.data``, which leaves no trace."""
        if self._sent:
            self._fail()

    def has_failed(self) -> bool:
        """Call when the step's backward has ended, before the remaining gradients are sent."""
        if self._is_observing:
            self._observe()
            allocated, peak = allocated_bytes()  # stock allocates its reduced gradients now
            fits = self._most_allocated <= max(allocated + self._bucket_bytes, peak - self._reduced_bytes)
            self._has_failed |= not fits
        self._is_observing = self._forward_ran = False
        while self._sent:
            weight, (gradient, version) = self._sent.popitem()
            self._has_failed |= weight.param.grad is not gradient or torch_private.version_of(gradient) != version
        return self._has_failed

    def _fail(self) -> None:
        self._has_failed = True
        self._sent.clear()

    def _observe(self) -> None:
        collectives = torch_private.count_collectives()
        self._has_failed |= self._collectives not in (None, collectives)
        self._collectives = collectives
        self._most_allocated = max(self._most_allocated, allocated_bytes()[0])
