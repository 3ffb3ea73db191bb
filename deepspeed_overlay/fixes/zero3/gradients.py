# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps track of the ZeRO-3 gradients that backward has produced, until their bucket takes them.

Note [Ready gradients]
    Inside a module, the order of the gradients may depend on the data. So a gradient that has arrived becomes ready
    where a module's backward begins or ends, and those that become ready together are sorted. The coordinator decides
    when a ready gradient is reduced. Once a plan fixes the order of the buckets, the order of arrival no longer
    matters, and gradients also become ready in the middle of a group, so that its first ones can be freed.

    While the script has hooks that may look at gradients, a gradient instead stays in ``.grad`` until the next one
    doesn't fit in the user's bucket, as on stock.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..common import torch_private
from ..common.streams import Stream, current_stream
from ..common.upstream_types import Zero3Param
from ..guards.backward_hooks import HookWatch


@dataclass(slots=True)
class _Gradient:
    """A gradient that awaits its reduce-scatter, and the streams that have written it."""

    param: Zero3Param
    producers: set[Stream]
    taken: torch.Tensor | None = None  # if None, the gradient is still the weight's ``.grad``


class UnreducedGradients:
    """The gradients of one ZeRO-3 optimizer that this rank has yet to reduce."""

    def __init__(self, optimizer: Any, hooks: HookWatch) -> None:
        self.hooks = hooks
        self.are_all_sent = False  # from the end of a backward's reductions to the end of DeepSpeed's epilogue
        self.arrived_numel = 0  # since gradients last became ready
        self._optimizer = optimizer
        self._arrived: dict[int, _Gradient] = {}  # by ds_id
        self._ready: dict[int, list[_Gradient]] = {}  # by ds_id, the oldest first
        self._arrive_in_parts: set[int] = set()  # within one module, as from several reentrant checkpoints
        self._in_stocks_bucket: Counter[torch.dtype] = Counter()  # in elements, while hooks may look

    def add(self, param: Zero3Param) -> list[int]:
        """Notes the gradient that the current stream has just produced. Returns the ids of those that became ready."""
        ready = self._leave_for_hooks(param) if self.hooks.gradient_arrived() else []
        if param.ds_id not in self._arrived:
            self._arrived[param.ds_id] = _Gradient(param, set())
        else:
            self._arrive_in_parts.add(param.ds_id)
        self._arrived[param.ds_id].producers.add(current_stream())
        self.arrived_numel += param.ds_numel
        return ready

    def make_all_ready(self) -> list[int]:
        """Returns the ids of the gradients that became ready."""
        return self._make_ready(self._arrived) if self._arrived else []

    def make_complete_ready(self) -> list[int]:
        """As ``make_all_ready``, in the middle of a module, where more may yet be added to some gradients."""
        return self._make_ready(self._arrived.keys() - self._arrive_in_parts)

    def end_backward(self) -> None:
        self._in_stocks_bucket.clear()
        self.are_all_sent = False

    def abandon(self) -> None:
        """A backward may have raised. What it left in ``.grad`` stays there, for ``zero_grad`` or the next one."""
        for ds_id, gradients in self._ready.items():
            if gradients[-1].taken is None:
                self._arrived.setdefault(ds_id, gradients[-1]).producers.update(gradients[-1].producers)
        self._ready.clear()
        self.are_all_sent = False

    def ready_ids(self) -> list[int]:
        return sorted(self._ready)

    def count_ready(self, ds_id: int) -> int:
        return len(self._ready.get(ds_id, ()))

    def are_ready(self, ids: Iterable[int]) -> bool:
        return all(map(self._ready.__contains__, ids))

    def take(self, param: Zero3Param, producers: set[Stream]) -> torch.Tensor | None:
        """The weight's oldest ready gradient, if any. Adds the streams that have written it to ``producers``."""
        self.hooks.unforeseen.stop_watching(param)  # two checkpointed segments may share the weight
        tensor = None
        if ready := self._ready.get(param.ds_id):
            gradient = ready.pop(0)
            if not ready:
                del self._ready[param.ds_id]
            producers |= gradient.producers
            if (tensor := gradient.taken) is None:
                tensor, param.grad = param.grad, None
                if param.ds_id in self._arrived:  # autograd has added to it
                    producers |= self._arrived.pop(param.ds_id).producers
        if tensor is not None and tensor.numel() != param.ds_numel:
            raise RuntimeError(f"{param.ds_summary()} has a gradient of {tensor.numel()} elements")
        return tensor

    def note_sent(self, params: Iterable[Zero3Param]) -> None:
        """See Note [Unforeseen reads]."""
        for param in () if self.hooks.may_look else params:
            self.hooks.unforeseen.watch(param)

    def _leave_for_hooks(self, param: Zero3Param) -> list[int]:
        dtype_of, ready = self._optimizer.get_param_comm_dtype, []
        dtype = dtype_of(param)
        if self._in_stocks_bucket[dtype] + param.ds_numel > self._optimizer.reduce_bucket_size:
            others = (other.param for other in self._arrived.values() if other.param is not param)
            ready = self._make_ready(other.ds_id for other in others if dtype_of(other) is dtype)
            del self._in_stocks_bucket[dtype]
        self._in_stocks_bucket[dtype] += param.ds_numel
        # A hook may write to the gradient, whose memory may be an activation's gradient too.
        if param.grad is not None and torch_private.has_views(param.grad):
            param.grad.data = param.grad.detach().clone()
        return ready

    def _make_ready(self, ids: Iterable[int]) -> list[int]:
        new, self.arrived_numel = [], 0
        for ds_id in sorted(ids):
            gradient = self._arrived.pop(ds_id)
            if (param := gradient.param).grad is None:  # zero_grad() has followed a backward that raised
                continue
            ready = self._ready.setdefault(ds_id, [])
            if ready and ready[-1].taken is None:  # two checkpointed segments share the weight
                ready[-1].producers |= gradient.producers
            else:
                ready.append(gradient)
                new.append(ds_id)
            if self.hooks.may_look:  # and on stock they would no longer find it
                ready[-1].taken, param.grad = param.grad, None
        return new
