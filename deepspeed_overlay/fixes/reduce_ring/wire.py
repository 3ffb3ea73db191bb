# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Puts ZeRO-1/2 buckets on the link. All of the reduction's collectives are made here, on one stream.

Note [One order across communicators]
    NCCL can deadlock if two communicators are busy at once, and a script's collective needn't use ours. A bucket waits
    for what the script has queued before it. For the script's collective to wait for the buckets before it:

    - A backward that has collectives of its own waits for each bucket, unless the config asks for overlap.
    - The reductions that outlast a backward end with a one-element all-reduce in the default group. NCCL runs the
      calls of one communicator in order, so a collective in that group, or in ours, comes after them.
    - Once the script has used any other process group, no reduction outlasts its backward.
"""

from typing import Any, NamedTuple

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from ..common.c10d import group_or_world
from ..common.streams import Event, Stream, current_stream, labelled, record_event, switched_to
from ..common.torch_private import collectives_by_group, count_collectives
from ..common.wait_clock import Cause, waits_for
from .averaging import Averaging
from .buckets import Bucket, Weight
from .in_flight import InFlight
from .sums import Sums


class Piece(NamedTuple):
    """This rank's term of one weight's sum."""

    tensor: torch.Tensor
    producer: Stream


class Ballot(NamedTuple):
    """The lasting buffers of one kind of poll."""

    on_host: torch.Tensor
    on_device: torch.Tensor


class Poll(NamedTuple):
    """A small all-reduce that has been launched, and whose result the host reads when it needs it."""

    numbers: torch.Tensor  # on the host
    done: Event

    @labelled("wait_for_census")
    @waits_for(Cause.GRADIENTS)
    def result(self) -> list[int]:
        if self.done is not None:
            self.done.synchronize()
        return self.numbers.tolist()


class Wire:
    """The reduction stream of one ZeRO-1/2 optimizer, and the buckets that are in flight on it."""

    def __init__(self, optimizer: Any, stream: Stream, sums: Sums, in_flight: InFlight | None) -> None:
        """With nothing ``in_flight``, backward waits for each bucket. A CPU has no ``stream``."""
        self._process_group = optimizer.dp_process_group
        self._averaging = Averaging(optimizer)
        self._stream = stream
        self._sums = sums
        self._in_flight = in_flight
        self._device = torch.device(get_accelerator().current_device_name())
        self._overlap_was_asked = bool(optimizer.overlap_comm)
        self._token = self.new_ballot(1).on_device
        # See Note [One order across communicators].
        self._saw_collective = False
        self._collectives: int | None = None  # that this rank had begun after this backward's latest bucket
        self._collectives_at_start = collectives_by_group()

    def new_ballot(self, size: int) -> Ballot:
        with switched_to(
            self._stream
        ):  # for good: fresh memory may still be in use, and a poll doesn't wait for backward
            on_device = torch.zeros(size, dtype=torch.int64, device=self._device)
            return Ballot(torch.empty_like(on_device, device="cpu", pin_memory=self._device.type == "cuda"), on_device)

    def piece_of(self, weight: Weight, gradient: torch.Tensor, may_overwrite: bool) -> Piece:
        """``gradient`` is ready on the current stream."""
        if self._stream is not None:
            gradient.record_stream(current_stream())  # an earlier micro-batch may have made it on another
        return Piece(self._averaging.before(gradient, weight.dtype, may_overwrite), current_stream())

    def added(self, earlier: Piece, piece: Piece) -> Piece:
        """The sum of two gradients for one weight, on the device of the earlier one. ``piece`` has just been made."""
        total = piece.tensor.add_(self._readable(earlier, piece.producer))
        return piece._replace(tensor=total.to(earlier.tensor.device))

    def reduce(self, bucket: Bucket, pieces: list[Piece | None], backward_communicates: bool) -> None:
        """Takes the ``pieces``, one for each weight."""
        current, stream = current_stream(), self._stream
        buffer = self._pack(bucket, pieces, current)
        pieces.clear()
        if stream is not None:
            stream.wait_stream(current)
        may_overlap = not (self.has_seen_other_collectives() or backward_communicates) or self._overlap_was_asked
        with switched_to(stream):
            _send(bucket, buffer)
            self._collectives = count_collectives()
            if bucket.own:
                self._averaging.after(buffer)
            receipt = self._sums.add(bucket, buffer)
        if self._in_flight is not None:
            buffer.record_stream(stream)  # Note [Loans]
            self._in_flight.add(0 if receipt.kept else bucket.nbytes, receipt.job or record_event(stream))
        if stream is not None and (self._in_flight is None or not may_overlap):
            _stand_by(current, stream)

    @waits_for(Cause.RANKS)
    def poll(self, ballot: Ballot, numbers: list[int]) -> Poll:
        """Starts to find the greatest of each number on any rank. The ballot's last result must have been read."""
        on_host, on_device = ballot
        on_host.numpy()[:] = numbers
        with switched_to(self._stream):
            on_device.copy_(on_host, non_blocking=True)
            dist.all_reduce(on_device, op=dist.ReduceOp.MAX, group=self._process_group)
            on_host.copy_(on_device, non_blocking=True)
        self._collectives = self._collectives and count_collectives()
        return Poll(on_host, None if self._stream is None else record_event(self._stream))

    def has_seen_other_collectives(self) -> bool:
        """Whether any backward so far has begun a collective of its own after one of its buckets."""
        self._saw_collective |= self._collectives is not None and self._collectives != count_collectives()
        return self._saw_collective

    def stop_counting(self) -> None:
        """The collectives from here to the next bucket are not in the middle of a backward."""
        self._collectives = None

    def order_before_the_script(self) -> bool:
        """Every rank calls this to leave its reductions in flight. Returns whether this rank may."""
        with switched_to(self._stream):
            dist.all_reduce(self._token)
        before = self._collectives_at_start
        used = {name for name, count in collectives_by_group().items() if count > before.get(name, 0)}
        if used_others := used - {group_or_world(group).group_name for group in (None, self._process_group)}:
            _stand_by(current_stream(), self._stream)
        return not used_others

    @labelled("wait_for_reductions")
    def drain(self) -> None:
        """Waits on the host for all that is in flight, since any stream may read the sums from now on."""
        if self._in_flight is not None:
            self._in_flight.end_step()

    def _pack(self, bucket: Bucket, pieces: list[Piece | None], current: Stream) -> torch.Tensor:
        tensors = [
            torch.zeros(weight.numel, dtype=weight.dtype, device=self._device)
            if piece is None
            else self._readable(piece, current)
            for weight, piece in zip(bucket.weights, pieces, strict=True)
        ]
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    def _readable(self, piece: Piece, current: Stream) -> torch.Tensor:
        tensor = piece.tensor.to(self._device)  # a stray may have waited on the host
        if piece.producer != current:  # DeepSpeed's #8061
            current.wait_stream(piece.producer)
            tensor.record_stream(current)
        return tensor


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
