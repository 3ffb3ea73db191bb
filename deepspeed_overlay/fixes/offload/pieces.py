# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Updates an offloaded partition in one pass, piece by piece, on the CPU and on the idle device at once.

The CPU takes pieces from the partition's end. It upcasts and scales a piece's gradient, steps it, and casts the new
weights while they are in its cache. Their copy to the device overlaps the next piece. The device takes pieces from the
start, a chunk of a few at a time, whenever one of its streams is idle: it fetches their state, steps it, and sends it
back. The first chunks may be on the device already, and stay there. Both give the same bits, so the split follows
their speeds and changes no result. The last piece is always the CPU's, because the kernel's last few elements take a
scalar path that rounds differently.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from ..common.engine_log import announce
from ..common.memory import allocated_bytes
from ..common.streams import Event, Stream, current_stream, record_event, switched_to
from ..common.torch_private import OutOfMemoryError
from .adam import AdamStep, AdamTensors, BetaPowers, CpuKernels, sample_numbers, step_in_torch
from .device_state import KeptPartition

_PIECE_NUMEL = 2**21  # a multiple of the kernel's widest vector loop, whose share for each core fits its cache
_PIECES_AT_ONCE = 4  # in a chunk, so that launching takes little of the CPU's time
_DEVICE_STREAMS = 3  # one fetches while another computes and the third sends back
_UPLOADS_IN_FLIGHT = 16

_StepOnDevice = Callable[[AdamTensors, torch.Tensor], None]


class _Uploads:
    """The pinned buffers and the stream through which the CPU's new weights reach the device."""

    def __init__(self, piece_numel: int) -> None:
        self.stream = get_accelerator().Stream()
        memory = torch.empty(_UPLOADS_IN_FLIGHT, piece_numel, dtype=torch.float32, device="cpu")
        self._buffers: torch.Tensor = get_accelerator().pin_memory(memory)
        self._sent: dict[int, Event] = {}
        self._turns = itertools.cycle(range(_UPLOADS_IN_FLIGHT))

    def send(self, master: torch.Tensor, weights: torch.Tensor) -> None:
        turn = next(self._turns)
        if turn in self._sent:
            self._sent[turn].synchronize()
        cast = self._buffers[turn].view(weights.dtype)[: len(master)].copy_(master)
        with switched_to(self.stream):
            weights.copy_(cast, non_blocking=True)
        self._sent[turn] = record_event(self.stream)


class _DeviceWorker:
    """One of the device's streams, with the memory in which it updates a chunk."""

    def __init__(self, stream: Stream, memory: torch.Tensor) -> None:
        self.stream = stream
        self._memory = memory
        self._has_started = False

    def is_idle(self) -> bool:
        return not self._has_started or bool(self.stream.query())

    def start(
        self,
        on_host: AdamTensors,
        scale: float,
        weights: torch.Tensor,
        step: _StepOnDevice,
        kept: torch.Tensor | None = None,
    ) -> None:
        """``kept`` is the chunk's state, if that is on the device."""
        self._has_started = True
        master, exp_avg, exp_avg_sq = self._memory[:3] if kept is None else kept
        gradient, scratch = self._memory[3:]
        on_both = ((master, on_host.master), (exp_avg, on_host.exp_avg), (exp_avg_sq, on_host.exp_avg_sq))
        state = on_both if kept is None else ()
        with switched_to(self.stream):
            for here, there in state:
                here.copy_(there, non_blocking=True)
            in_own_dtype = scratch.view(on_host.gradient.dtype)[: len(master)].copy_(
                on_host.gradient, non_blocking=True
            )
            step(AdamTensors(master, gradient.copy_(in_own_dtype).mul_(scale), exp_avg, exp_avg_sq), scratch)
            weights.copy_(scratch.view(weights.dtype)[: len(master)].copy_(master), non_blocking=True)
            for here, there in state:
                there.copy_(here, non_blocking=True)


class PiecewiseAdam:
    """DeepSpeedCPUAdam's step for the partitions of one optimizer, together with the copy to the model's weights."""

    def __init__(self, adam: Any, largest_numel: int, weights_are_offloaded: bool) -> None:
        self._piece_numel = min(_PIECE_NUMEL, max(1, largest_numel))
        self.chunk_numel = _PIECES_AT_ONCE * self._piece_numel
        self._kernels = CpuKernels(adam, count=-(-largest_numel // self._piece_numel))
        self._powers, self._is_adamw, self._sample = BetaPowers(), adam.adam_w_mode, sample_numbers()
        self._gradient = torch.empty(self._piece_numel, dtype=torch.float32, device="cpu")
        has_streams = not get_accelerator().is_synchronized_device()
        self._streams = [get_accelerator().Stream() for _ in range(_DEVICE_STREAMS if has_streams else 0)]
        self._uploads = _Uploads(self._piece_numel) if has_streams and not weights_are_offloaded else None
        self._has_told_of_other_bits = False

    def step(
        self, step: AdamStep, tensors: AdamTensors, scale: float, weights: torch.Tensor, kept: KeptPartition | None
    ) -> int:
        """``scale`` multiplies the gradient, which stays as it is. The weights and the state are new on return.

        Returns how many chunks the device could have updated.
        """
        expected = self._sample.clone()
        self._kernels.begin_partition(step, AdamTensors(*expected))
        on_device = functools.partial(step_in_torch, step, self._powers.advance(step), self._is_adamw)
        workers = self._make_workers(tensors, on_device, expected, at_least=int(kept is not None))
        if kept is not None and not workers:
            kept.resize(0)
        streams = [worker.stream for worker in workers] + ([self._uploads.stream] if self._uploads else [])
        for stream in streams:
            stream.wait_stream(current_stream())  # which may still use the old weights, or the workers' memory
        start, end, at_once = 0, len(weights), self.chunk_numel
        try:
            for chunk, worker in zip(kept.chunks if kept else (), itertools.cycle(workers)):
                span = slice(start, start := start + at_once)
                worker.start(tensors.piece(span), scale, weights[span], on_device, chunk)
            while start < end:
                for worker in workers:
                    if start + at_once < end and worker.is_idle():
                        span = slice(start, start := start + at_once)
                        worker.start(tensors.piece(span), scale, weights[span], on_device)
                span = slice((end - 1) // self._piece_numel * self._piece_numel, end)
                self._step_on_cpu(step, tensors.piece(span), scale, weights[span])
                end = span.start
        finally:
            self._kernels.end_partition(step)
            for stream in streams:
                stream.synchronize()
        return (len(weights) - 1) // at_once if workers else 0

    def _step_on_cpu(self, step: AdamStep, piece: AdamTensors, scale: float, weights: torch.Tensor) -> None:
        gradient = piece.gradient
        if gradient.dtype is not torch.float32 or scale != 1:
            gradient = self._gradient[: len(gradient)].copy_(gradient)
        if scale != 1:
            gradient.mul_(scale)
        self._kernels.step_piece(step, piece._replace(gradient=gradient))
        if self._uploads is None:
            weights.copy_(piece.master)
        else:
            self._uploads.send(piece.master, weights)

    def _make_workers(
        self, tensors: AdamTensors, step: _StepOnDevice, expected: torch.Tensor, at_least: int
    ) -> list[_DeviceWorker]:
        """None unless the state is pinned, their memory fits under the job's peak, and the device gives the bits."""
        numel, accelerator = self.chunk_numel, get_accelerator()
        if not self._streams or len(tensors.master) <= numel or not all(map(accelerator.is_pinned, tensors)):
            return []
        allocated, peak = allocated_bytes()
        count = min(len(self._streams), max(at_least, (peak - allocated) // (5 * 4 * numel)))
        device = accelerator.current_device_name()
        try:
            if count < 1 or not self._gives_the_same_bits(step, expected, device):
                return []
            memory = [torch.empty(5, numel, dtype=torch.float32, device=device) for _ in range(count)]
        except OutOfMemoryError:
            return []
        return list(map(_DeviceWorker, self._streams, memory))

    def _gives_the_same_bits(self, step: _StepOnDevice, expected: torch.Tensor, device: str) -> bool:
        """See Note [The same bits on the device]."""
        sample = self._sample.to(device, copy=True)
        step(AdamTensors(*sample), torch.empty_like(sample[0]))
        sample = sample.cpu()
        sample[1] = expected[1]  # the gradient, which only the device overwrites
        if not (is_same := torch.equal(sample, expected)) and not self._has_told_of_other_bits:
            self._has_told_of_other_bits = True
            announce("the CPU makes the offloaded update alone, because the device rounds Adam's step differently")
        return is_same
