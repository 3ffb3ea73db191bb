# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets ZeRO-1 send gradients under backward though the config hasn't asked for it.

Note [Sent on trial]
    Without ``overlap_comm``, ZeRO-1 reads the gradients only when backward has ended. Until then a script may add to
    one, replace it, or drop them all and try again. So we send copies, and leave the gradients alone. If one has
    changed on any rank by the end, all ranks send them afresh, and the trial is over.

    The first step only looks on. It ends the trial if backward has collectives of its own, among which ours could
    fall differently on each rank, or if this rank's sums wouldn't fit beside the gradients under the peak.
"""

from typing import Any

import torch

from ..common import torch_private
from ..common.memory import allocated_bytes
from .buckets import Weight


class Trial:
    """The state of speculative reductions: which gradients were sent early, and whether any has changed since."""

    def __init__(self, engine: Any, sum_bytes: int, slack_bytes: int) -> None:
        self.order: dict[Weight, None] = {}  # in which the gradients came, while looking on
        self._engine = engine
        self._sum_bytes, self._slack_bytes = sum_bytes, slack_bytes
        self._looks_on = True
        self._collectives: int | None = None  # as backward began
        self._most_allocated = 0
        self._sent: dict[Weight, tuple[torch.Tensor, int]] = {}
        self._spoiled = self._forward_ran = False

    def begin_forward(self) -> None:
        self._collectives = None
        if torch.is_grad_enabled() and not torch_private.in_backward():
            self._forward_ran = True
            if self._sent:  # a backward has raised
                self.spoil()

    def may_send(self, weight: Weight) -> bool:
        """Call as its gradient arrives. Another engine may share the model, and have run this backward."""
        engine = self._engine
        if weight in self._sent:
            self.spoil()
        if self._spoiled or not self._forward_ran:
            return False
        if self._looks_on:
            self.order.pop(weight, None)
            self.order[weight] = None
            self._look()
            return False
        reduces = engine.enable_backward_allreduce and not engine.inside_no_sync_ctxt
        return bool(reduces and engine.is_gradient_accumulation_boundary())

    def note_sent(self, weight: Weight) -> None:
        self._sent[weight] = weight.param.grad, torch_private.version_of(weight.param.grad)

    def note_hooks(self) -> None:
        """They may write to a gradient through ``.data``, which leaves no trace."""
        if self._sent:
            self.spoil()

    def spoil(self) -> None:
        self._spoiled = True
        self._sent.clear()

    def has_failed(self) -> bool:
        """Call when the step's backward has ended, before the rest is sent."""
        if self._looks_on:
            self._look()
            allocated, peak = allocated_bytes()  # stock makes its sums now
            fits = self._most_allocated <= max(allocated + self._slack_bytes, peak - self._sum_bytes)
            self._spoiled |= not fits
        self._looks_on = self._forward_ran = False
        while self._sent:
            weight, (gradient, version) = self._sent.popitem()
            self._spoiled |= weight.param.grad is not gradient or torch_private.version_of(gradient) != version
        return self._spoiled

    def _look(self) -> None:
        collectives = torch_private.count_collectives()
        self._spoiled |= self._collectives not in (None, collectives)
        self._collectives = collectives
        self._most_allocated = max(self._most_allocated, allocated_bytes()[0])
