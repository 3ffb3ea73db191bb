# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Takes reduced gradients to an offloaded ZeRO-1/2 optimizer.

DeepSpeed's code for that makes the host wait: for each copy unless the memory is pinned, and before it adds to an
earlier sum. So under overlap it runs on a thread and a stream of its own, and backward ends with a wait for all of the
copies. While a script's hooks may look at the offloaded gradients, it runs on the reduction stream, as on stock.
"""

from concurrent import futures
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from deepspeed.accelerator import get_accelerator

from ..common.streams import Event, current_stream, record_event
from ..common.torch_private import without_subclasses
from .buckets import Weight

_Reduced = list[tuple[Weight, torch.Tensor]]


class HostCopy(NamedTuple):
    """The copy of one bucket to the host. It has the methods of an event, so that the in-flight queue can wait."""

    future: futures.Future[None]

    def query(self) -> bool:
        return self.future.done()

    def synchronize(self) -> None:
        self.future.result()


class HostCopies:
    """The thread and the stream that copy one optimizer's reduced gradients to the host."""

    def __init__(self, optimizer: Any, overlaps: bool) -> None:
        self._optimizer = optimizer
        self._dtype = optimizer._gradient_reduction_buffer_dtype()
        self._stand_ins: dict[Weight, SimpleNamespace] = {}
        self._thread: futures.ThreadPoolExecutor | None = None
        self._latest: futures.Future[None] | None = None
        if overlaps:
            accelerator = get_accelerator()
            self._stream = accelerator.Stream()
            self._thread = futures.ThreadPoolExecutor(
                1, "zero_overlay", accelerator.set_device, (accelerator.current_device(),)
            )

    def start(self, gradients: _Reduced, hooks_may_look: bool) -> HostCopy | None:
        """``gradients`` are ready on the current stream."""
        if self._thread is None or hooks_may_look:
            self.wait()
            self._copy(gradients)
            return None
        self._latest = self._thread.submit(self._copy_after, record_event(current_stream()), gradients)
        return HostCopy(self._latest)

    def wait(self) -> None:
        """The host waits for the thread's copies."""
        latest, self._latest = self._latest, None
        if latest is not None:
            latest.result()

    def _copy_after(self, reduced: Event, gradients: _Reduced) -> None:
        self._stream.wait_event(reduced)
        with get_accelerator().stream(self._stream):
            self._copy(gradients)
        self._stream.synchronize()
        gradients.clear()

    def _copy(self, gradients: _Reduced) -> None:
        for weight, gradient in gradients:
            stand_in = self._stand_in(weight)
            stand_in.grad = stand_in.grad_accum = gradient.to(self._dtype)
            with without_subclasses():  # the offloaded update gives its gradients a class, to notice a script's use
                self._optimizer.copy_grads_in_partition(stand_in, weight.group)
            stand_in.grad = stand_in.grad_accum = None

    def _stand_in(self, weight: Weight) -> SimpleNamespace:
        """DeepSpeed reads the gradient from a weight, and the real one belongs to backward."""
        if weight not in self._stand_ins:
            numel, param_ids = weight.numel, self._optimizer.param_id
            self._stand_ins[weight] = SimpleNamespace(numel=lambda: numel, dtype=self._optimizer.dtype)
            param_ids[id(self._stand_ins[weight])] = param_ids[id(weight.param)]
        return self._stand_ins[weight]
