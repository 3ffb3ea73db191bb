# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Launches the reductions of ZeRO-1/2. All of the reducer's collectives are made here, on one stream.

Note [One order across communicators]
    NCCL can deadlock if two communicators are busy at once, and a script's collective needn't use ours. A bucket waits
    for what the script has queued before it. Three rules make the script's collectives wait for earlier buckets:

    - A backward that has collectives of its own waits for each bucket, unless the config asks for overlap.
    - The reductions that outlast a backward end with a one-element all-reduce in the default group. NCCL runs the
      calls of one communicator in order, so a collective in that group, or in ours, comes after them.
    - Once the script has used any other process group, no reduction outlasts its backward.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from ..common.c10d import group_or_world
from ..common.inflight_queue import FreedBucket
from ..common.rank_sync import PendingMax, RankSync
from ..common.streams import Stream, current_stream, labelled, record_event, switched_to
from ..common.torch_private import collectives_by_group, count_collectives
from ..common.wait_clock import Cause, waits_for
from .accumulation import AccumulatedGradients
from .averaging import Averaging
from .buckets import Bucket, Weight
from .host_copies import HostCopy
from .reduce_budget import ReduceBudget


class LocalGradient(NamedTuple):
    """This rank's gradient for one weight, scaled and flat, with the stream that made it."""

    tensor: torch.Tensor
    producer: Stream


class BucketSender:
    """The reduction stream of one ZeRO-1/2 optimizer."""

    def __init__(
        self, optimizer: Any, stream: Stream, accumulated: AccumulatedGradients, budget: ReduceBudget | None
    ) -> None:
        """With no ``budget``, backward waits for each bucket. A CPU has no ``stream``."""
        self._averaging = Averaging(optimizer)
        self._stream = stream
        self._accumulated = accumulated
        self._budget = budget
        self._device = torch.device(get_accelerator().current_device_name())
        self._overlap_was_asked = bool(optimizer.overlap_comm)
        self._ranks = RankSync(optimizer.dp_process_group, stream)
        # See Note [One order across communicators].
        self._default_group = RankSync(None, stream)
        self._ordered_groups = [None, optimizer.dp_process_group]
        self._saw_collective = False
        self._collectives: int | None = None  # that this rank had begun after this backward's latest bucket
        self._collectives_at_start = collectives_by_group()

    def copy_of(self, weight: Weight, gradient: torch.Tensor, may_overwrite: bool) -> LocalGradient:
        """``gradient`` is ready on the current stream."""
        if self._stream is not None:
            gradient.record_stream(current_stream())  # an earlier micro-batch may have made it on another stream
        return LocalGradient(self._averaging.before(gradient, weight.dtype, may_overwrite), current_stream())

    def sum_of(self, earlier: LocalGradient, newest: LocalGradient) -> LocalGradient:
        """The sum of two gradients for one weight, on the device of the earlier one."""
        total = newest.tensor.add_(self._readable(earlier, newest.producer))
        return newest._replace(tensor=total.to(earlier.tensor.device))

    def reduce(self, bucket: Bucket, gradients: list[LocalGradient | None], backward_communicates: bool) -> None:
        """Empties ``gradients``, which has an entry for each of the bucket's weights. None stands for zeros."""
        buffer = self._pack(bucket, gradients, current_stream())
        gradients.clear()
        with self._launching(backward_communicates):
            self._launch(bucket, buffer)

    def send_the_rest(self, backward_communicates: bool) -> None:
        """Call after the last of a series of buckets, at the same point on every rank. This sender keeps none back."""

    def start_max(self, numbers: list[int]) -> PendingMax:
        """A metadata all-reduce, in order with the buckets. It doesn't count as a collective of the script's."""
        pending = self._ranks.start_max(numbers)
        self._collectives = self._collectives and count_collectives()
        return pending

    def has_seen_other_collectives(self) -> bool:
        """Whether any backward so far has begun a collective of its own after one of its buckets."""
        self._saw_collective |= self._collectives is not None and self._collectives != count_collectives()
        return self._saw_collective

    def stop_counting(self) -> None:
        """The collectives from here to the next bucket are not in the middle of a backward."""
        self._collectives = None

    def order_before_the_script(self) -> bool:
        """Every rank calls this to leave its reductions in flight. Returns whether this rank may do so."""
        self._default_group.start_max([0])
        before = self._collectives_at_start
        used = {name for name, count in collectives_by_group().items() if count > before.get(name, 0)}
        if used_others := used - {group_or_world(group).group_name for group in self._ordered_groups}:
            _block_compute(current_stream(), self._stream)
        return not used_others

    @labelled("wait_for_reductions")
    def drain(self) -> None:
        """Waits on the host for all that is in flight, since any stream may read the gradients from now on."""
        if self._budget is not None:
            self._budget.end_step()

    @contextlib.contextmanager
    def _launching(self, backward_communicates: bool) -> Iterator[None]:
        """Goes around the collectives for gradients. See Note [One order across communicators]."""
        if self._stream is not None:
            self._stream.wait_stream(current_stream())
        may_overlap = not (self.has_seen_other_collectives() or backward_communicates) or self._overlap_was_asked
        yield
        self._collectives = count_collectives()
        if self._stream is not None and (self._budget is None or not may_overlap):
            _block_compute(current_stream(), self._stream)

    def _launch(self, bucket: Bucket, buffer: torch.Tensor) -> None:
        with switched_to(self._stream):
            _reduce_to_owners(bucket, buffer)
        self._accumulate(bucket, buffer)

    def _accumulate(self, bucket: Bucket, reduced: torch.Tensor) -> None:
        with switched_to(self._stream):
            if bucket.own:
                self._averaging.after(reduced)
            use = self._accumulated.add(bucket, reduced)
        self._let_go(reduced, 0 if use.is_kept else bucket.nbytes, use.host_copy)

    def _let_go(self, buffer: torch.Tensor, nbytes: int, host_copy: HostCopy | None = None) -> None:
        """Counts ``nbytes`` as in flight until the work that is queued on ``buffer`` has run."""
        if self._budget is not None:
            buffer.record_stream(self._stream)  # Note [No buffer is reused]
            self._budget.add(FreedBucket(nbytes, host_copy or record_event(self._stream)))

    def _pack(self, bucket: Bucket, gradients: list[LocalGradient | None], current: Stream) -> torch.Tensor:
        tensors = [
            torch.zeros(weight.numel, dtype=weight.dtype, device=self._device)
            if gradient is None
            else self._readable(gradient, current)
            for weight, gradient in zip(bucket.weights, gradients, strict=True)
        ]
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    def _readable(self, gradient: LocalGradient, current: Stream) -> torch.Tensor:
        tensor = gradient.tensor.to(self._device)  # a gradient that missed its bucket may have waited on the host
        if gradient.producer != current:  # DeepSpeed's #8061
            current.wait_stream(gradient.producer)
            tensor.record_stream(current)
        return tensor


@waits_for(Cause.GRADIENTS)
def _reduce_to_owners(bucket: Bucket, buffer: torch.Tensor) -> None:
    for owner, start, end in bucket.calls:
        part = buffer if len(bucket.calls) == 1 else buffer[start:end]
        if owner is None:
            dist.all_reduce(part, group=bucket.process_group)
        else:
            dist.reduce(part, dist.get_global_rank(bucket.process_group, owner), group=bucket.process_group)


@waits_for(Cause.GRADIENTS)
def _block_compute(compute: Stream, reductions: Stream) -> None:
    compute.wait_stream(reductions)
