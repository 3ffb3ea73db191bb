# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Shows ZeRO-1/2 gradients to a script's hooks as stock DeepSpeed would.

Note [Gradients that hooks can see]
    A gradient stays in ``.grad`` until the next one doesn't fit in the user's bucket. Then the bucket is sent, and
    each owner finds its reduced gradients in ``.grad``. By then the previous bucket has been reduced. If the config
    doesn't ask for overlap, so has this one. See also Note [Hooks on some ranks].
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ..common import torch_private
from ..common.streams import Stream, current_stream, record_event
from .accumulation import AccumulatedGradients
from .buckets import Weight
from .scheduler import BucketScheduler

Take = Callable[[Weight], None]
"""Moves a weight's gradient from ``.grad`` to the scheduler."""


class VisibleGradients:
    """The gradients that stay in ``.grad`` for a script's hooks, in buckets of the user's size."""

    def __init__(self, optimizer: Any, accumulated: AccumulatedGradients, scheduler: BucketScheduler) -> None:
        self._optimizer = optimizer
        self._accumulated = accumulated
        self._scheduler = scheduler
        self._buckets: dict[torch.dtype, list[tuple[Weight, Stream]]] = defaultdict(list)  # with each producer
        self._numel: Counter[torch.dtype] = Counter()
        self._scratch: torch.Tensor | None = None

    def add(self, weight: Weight, take: Take) -> None:
        self._accumulated.keep_this_backward_apart()
        dtype = weight.dtype
        if self._buckets[dtype] and self._numel[dtype] + weight.numel > self._optimizer.reduce_bucket_size:
            self._reduce(self._take_bucket(dtype, take))
        self._buckets[dtype].append((weight, current_stream()))
        self._numel[dtype] += weight.numel
        gradient = self._optimizer.get_gradient_for_reduction(weight.param)
        if torch_private.has_views(gradient):  # a hook may write to it, and it may be an activation's gradient too
            gradient.data = gradient.detach().clone()

    def take_the_rest(self, take: Take) -> None:
        for dtype in list(self._buckets):
            self._take_bucket(dtype, take)

    def end_backward(self) -> None:
        """Call once every gradient has been reduced."""
        self._accumulated.add_this_backward()
        self._scratch = None

    def _take_bucket(self, dtype: torch.dtype, take: Take) -> list[Weight]:
        bucket, current = self._buckets.pop(dtype), current_stream()
        del self._numel[dtype]
        for weight, producer in bucket:
            if producer != current:
                current.wait_stream(producer)
            take(weight)
        return [weight for weight, _ in bucket]

    def _reduce(self, weights: list[Weight]) -> None:
        optimizer, stream = self._optimizer, self._optimizer.reduction_stream
        earlier = None if stream is None else record_event(stream)
        self._scheduler.flush()
        if stream is not None:
            current_stream().wait_event(earlier if optimizer.overlap_comm else record_event(stream))
        for weight in () if optimizer.use_grad_accum_attribute else weights:
            if (reduced := self._accumulated.of_this_backward(weight)) is not None:
                weight.param.grad = reduced.view(weight.param.shape)
            elif not optimizer.partition_gradients:  # stock leaves a view of a bucket that it fills again
                if self._scratch is None or len(self._scratch) < weight.numel:
                    self._scratch = weight.param.new_zeros(weight.numel)
                weight.param.grad = self._scratch[: weight.numel].view(weight.param.shape)
