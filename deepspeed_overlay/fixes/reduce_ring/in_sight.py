# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Shows ZeRO-1/2 gradients to a script's hooks as stock DeepSpeed would.

Note [Buckets for hooks]
    A gradient stays in ``.grad`` until the next one doesn't fit in the user's bucket. Then the bucket is sent, and
    each owner finds its reduced gradients in ``.grad``. By then the bucket before it has been reduced, or it has
    itself if the config doesn't ask for overlap. See also Note [Hooks on some ranks].
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ..common import torch_private
from ..common.streams import Stream, current_stream, record_event
from .buckets import Weight
from .sums import Sums


class InSight:
    """The gradients that stay in ``.grad`` for a script's hooks, in buckets of the user's size."""

    def __init__(self, optimizer: Any, sums: Sums, take: Callable[[Weight], None], send: Callable[[], None]) -> None:
        self._optimizer = optimizer
        self._sums = sums
        self._take, self._send = take, send
        self._left: dict[torch.dtype, list[tuple[Weight, Stream]]] = defaultdict(list)  # with their producers
        self._numel: Counter[torch.dtype] = Counter()
        self._scratch: torch.Tensor | None = None

    def add(self, weight: Weight) -> None:
        if self._sums.apart is None:
            self._sums.apart = {}
        if self._left[weight.dtype] and self._numel[weight.dtype] + weight.numel > self._optimizer.reduce_bucket_size:
            self._flush(weight.dtype)
        self._left[weight.dtype].append((weight, current_stream()))
        self._numel[weight.dtype] += weight.numel
        gradient = self._optimizer.get_gradient_for_reduction(weight.param)
        if torch_private.has_views(gradient):  # a hook may write to it, and it may be an activation's gradient too
            gradient.data = gradient.detach().clone()

    def take_the_rest(self) -> None:
        for dtype in list(self._left):
            self._take_all(dtype)

    def end_backward(self) -> None:
        """Call once all has been reduced."""
        self._sums.join()
        self._scratch = None

    def _take_all(self, dtype: torch.dtype) -> list[Weight]:
        left, current = self._left.pop(dtype), current_stream()
        del self._numel[dtype]
        for weight, producer in left:
            if producer != current:
                current.wait_stream(producer)
            self._take(weight)
        return [weight for weight, _ in left]

    def _flush(self, dtype: torch.dtype) -> None:
        optimizer, weights = self._optimizer, self._take_all(dtype)
        stream = optimizer.reduction_stream
        earlier = None if stream is None else record_event(stream)
        self._send()
        if stream is not None:
            current_stream().wait_event(earlier if optimizer.overlap_comm else record_event(stream))
        for weight in () if optimizer.use_grad_accum_attribute else weights:
            if self._sums.apart and weight in self._sums.apart:
                weight.param.grad = self._sums.apart[weight].view(weight.param.shape)
            elif not optimizer.partition_gradients:  # stock leaves a view of a bucket that it fills again
                if self._scratch is None or len(self._scratch) < weight.numel:
                    self._scratch = weight.param.new_zeros(weight.numel)
                weight.param.grad = self._scratch[: weight.numel].view(weight.param.shape)
