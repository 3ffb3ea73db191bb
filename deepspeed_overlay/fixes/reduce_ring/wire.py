# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Puts ZeRO-1/2 buckets on the link. All of the reduction's collectives are made here, on one stream."""

from typing import Any, NamedTuple

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from ..common.streams import Event, Stream, current_stream, labelled, record_event, switched_to
from ..common.wait_clock import Cause, waits_for
from .averaging import Averaging
from .buckets import Bucket, Weight
from .in_flight import InFlight
from .sums import Sums


class Piece(NamedTuple):
    """This rank's term of one weight's sum."""

    tensor: torch.Tensor
    producer: Stream


class Poll(NamedTuple):
    numbers: torch.Tensor  # on the host
    done: Event

    @labelled("wait_for_census")
    @waits_for(Cause.GRADIENTS)
    def result(self) -> list[int]:
        if self.done is not None:
            self.done.synchronize()
        return self.numbers.tolist()


class Wire:
    def __init__(self, optimizer: Any, stream: Stream, sums: Sums, in_flight: InFlight | None, poll_size: int) -> None:
        """With nothing ``in_flight``, backward waits for each bucket. A CPU has no ``stream``."""
        self._process_group = optimizer.dp_process_group
        self._averaging = Averaging(optimizer)
        self._stream = stream
        self._sums = sums
        self._in_flight = in_flight
        self._device = torch.device(get_accelerator().current_device_name())
        with switched_to(stream):  # for good: fresh memory may still be in use, and a poll doesn't wait for backward
            self._votes = torch.empty(poll_size, dtype=torch.int64, device=self._device)
            self._ballot = torch.empty_like(self._votes, device="cpu", pin_memory=self._device.type == "cuda")

    def piece_of(self, weight: Weight, gradient: torch.Tensor, may_overwrite: bool) -> Piece:
        """``gradient`` is ready on the current stream."""
        if self._stream is not None:
            gradient.record_stream(current_stream())  # an earlier micro-batch may have made it on another
        return Piece(self._averaging.before(gradient, weight.dtype, may_overwrite), current_stream())

    def reduce(self, bucket: Bucket, pieces: list[Piece | None]) -> None:
        """Takes the ``pieces``, one for each weight."""
        current, stream = current_stream(), self._stream
        buffer = self._pack(bucket, pieces, current)
        pieces.clear()
        if stream is not None:
            stream.wait_stream(current)
        with switched_to(stream):
            _send(bucket, buffer)
            if bucket.own:
                self._averaging.after(buffer)
            receipt = self._sums.add(bucket, buffer)
        if self._in_flight is not None:
            buffer.record_stream(stream)  # Note [Loans]
            self._in_flight.add(0 if receipt.kept else bucket.nbytes, receipt.job or record_event(stream))
        elif stream is not None:
            _stand_by(current, stream)

    @waits_for(Cause.RANKS)
    def poll(self, numbers: list[int]) -> Poll:
        """Starts to find the greatest of each number on any rank. The last poll's result must have been read."""
        self._ballot.numpy()[:] = numbers
        with switched_to(self._stream):
            self._votes.copy_(self._ballot, non_blocking=True)
            dist.all_reduce(self._votes, op=dist.ReduceOp.MAX, group=self._process_group)
            self._ballot.copy_(self._votes, non_blocking=True)
        return Poll(self._ballot, None if self._stream is None else record_event(self._stream))

    @labelled("wait_for_reductions")
    def drain(self) -> None:
        """Waits on the host for all that is in flight, since any stream may read the sums from now on."""
        if self._in_flight is not None:
            self._in_flight.end_step()

    def _pack(self, bucket: Bucket, pieces: list[Piece | None], current: Stream) -> torch.Tensor:
        tensors = []
        for weight, piece in zip(bucket.weights, pieces, strict=True):
            if piece is None:
                tensors.append(torch.zeros(weight.numel, dtype=weight.dtype, device=self._device))
                continue
            if piece.producer != current:  # DeepSpeed's #8061
                current.wait_stream(piece.producer)
                piece.tensor.record_stream(current)
            tensors.append(piece.tensor)
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


@waits_for(Cause.GRADIENTS)
def _send(bucket: Bucket, buffer: torch.Tensor) -> None:
    for owner, start, end in bucket.calls:
        part = buffer if len(bucket.calls) == 1 else buffer[start:end]
        if owner is None:
            dist.all_reduce(part, group=bucket.process_group)
        else:
            dist.reduce(part, dist.get_global_rank(bucket.process_group, owner), group=bucket.process_group)


@waits_for(Cause.GRADIENTS)
def _stand_by(current: Stream, sending: Stream) -> None:
    current.wait_stream(sending)
