# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The all-gather that ends a ZeRO-1/2 step. Where that is quicker, it sends only the weights that have changed.

At the learning rates of fine-tuning, a step is too small to change most 16-bit weights. Finding and applying the
changes takes passes over the model, which a fast link doesn't repay. So the ranks time a plain gather now and then,
and send changes for as long as that has saved time. The weights have the same bits either way, so timing decides no
result.

Note [Copies that differ]
    A plain gather also overwrites what a script has done to the weights on one rank. So after the changes the ranks
    compare checksums of their copies, and make a plain gather too if those differ.
"""

import contextlib
import time
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from ..common.c10d import size_of
from ..common.collectives import Collectives
from ..common.engine_log import announce
from ..common.memory import allocated_bytes
from ..common.packing import padding_to_align
from ..common.rank_sync import RankSync
from ..common.torch_private import OutOfMemoryError
from ..common.wait_clock import Cause, waits_for
from . import changes

_LEAST_BYTES = 32 * 2**20  # of a parameter group whose changes are worth looking for
_STEPS_BETWEEN_TIMINGS = 64
_NUMEL_OF_A_PIECE = 2**27  # of all ranks' partitions together. It bounds the memory for applying changes.
_NO_LIMIT = 2**60


class WeightGather:
    """Spreads one optimizer's updated weights. A parameter group is a flat buffer, with a partition to a rank."""

    def __init__(self, optimizer: Any, collectives: Collectives) -> None:
        groups = range(len(optimizer.bit16_groups_flat))
        self._groups = {
            index: _GroupGather(optimizer, index, collectives)
            for index in groups
            if size_of(optimizer.real_dp_process_group[index]) > 1
        }

    def keep_old_weights(self, group: int) -> None:
        """Call before the update writes this rank's partition, and as late as possible."""
        if group in self._groups:
            self._groups[group].keep_old_weights()

    @waits_for(Cause.WEIGHTS)
    def gather(self) -> None:
        for group in self._groups.values():
            group.gather()


class _GroupGather:
    """The gather of one parameter group, and the timing by which all ranks choose its kind."""

    def __init__(self, optimizer: Any, index: int, collectives: Collectives) -> None:
        self._optimizer, self._index, self._collectives = optimizer, index, collectives
        self._process_group = optimizer.real_dp_process_group[index]
        self._ranks = RankSync(self._process_group)
        self._steps = 0
        self._time_to_beat: int | None = None  # a plain gather's, for as long as changes are sent
        self._time_saved = 0  # since that gather, so that one step with many changes doesn't end the saving
        self._old: torch.Tensor | None = None  # this rank's partition before the update
        self._has_announced = False

    def keep_old_weights(self) -> None:
        """The copy usually takes the place of the 16-bit gradients that the update has dropped.

        A rank without it has all ranks make a plain gather. In deterministic mode, applying changes would sort them.
        """
        if self._time_to_beat is None or torch.are_deterministic_algorithms_enabled():
            return
        optimizer, own = self._optimizer, self._own(self._weights()).view(torch.int16)
        replaces_gradients = not optimizer.cpu_offload and optimizer.gradient_accumulation_dtype == optimizer.dtype
        if replaces_gradients or own.nbytes <= _spare_bytes():
            with contextlib.suppress(OutOfMemoryError):
                self._old = own.clone()

    def gather(self) -> None:
        weights, old, self._old = self._weights(), self._old, None
        self._steps += 1
        is_worth_trying = weights.element_size() == 2 and weights.nbytes >= _LEAST_BYTES
        if is_worth_trying and self._steps % _STEPS_BETWEEN_TIMINGS == 2:  # the first gather also connects the ranks
            start = self._start_timing()
            self._gather_all(weights)
            self._time_to_beat, self._time_saved = self._microseconds_since(start, weights), 0
        elif self._time_to_beat is None:
            self._gather_all(weights)
        else:
            start = self._start_timing()
            if not self._gather_changes(weights.view(torch.int16), old):
                self._gather_all(weights)
            self._time_saved += self._time_to_beat - self._microseconds_since(start, weights)
            if self._time_saved <= 0:
                self._time_to_beat = None
            elif not self._has_announced:
                announce(f"sends only the weights that changed in parameter group {self._index}, which is quicker")
                self._has_announced = True

    def _gather_all(self, weights: torch.Tensor) -> None:
        self._collectives.all_gather([weights], [self._own(weights)], self._process_group)

    def _gather_changes(self, weights: torch.Tensor, old: torch.Tensor | None) -> bool:
        """Returns whether all ranks now have all the new weights, which is the same answer on each."""
        ranks, new = size_of(self._process_group), self._own(weights)
        width = _NUMEL_OF_A_PIECE // ranks
        pieces = [slice(start, min(start + width, len(new))) for start in range(0, len(new), width)]
        spare, counts = _spare_bytes(), [len(new)] * len(pieces)
        if old is not None:
            counts = torch.stack([changes.count(old[piece], new[piece]) for piece in pieces]).tolist()
        least_spare_negated, *counts = self._ranks.max([-spare, *counts])
        needed = max(counts) * (changes.BYTES_TO_ENCODE_A_CHANGE + ranks * changes.BYTES_TO_APPLY_A_CHANGE)
        has_room = needed <= -least_spare_negated
        if old is None or not has_room or sum(counts) * changes.BYTES_PER_CHANGE >= new.nbytes:
            return False
        for piece, count in zip(pieces, counts, strict=True):
            message = changes.encode(old[piece], new[piece], count + padding_to_align(count, itemsize=1))
            messages = message.new_empty(ranks, len(message))
            self._collectives.all_gather([messages.view(-1)], [message], self._process_group)
            changes.apply(messages, weights.view(ranks, -1), piece)
        return not self._ranks.differs(changes.checksum(weights))  # Note [Copies that differ]

    def _start_timing(self) -> float:
        """Once every rank's device has finished the update."""
        dist.barrier(self._process_group)
        return time.perf_counter()

    def _microseconds_since(self, start: float, weights: torch.Tensor) -> int:
        """The least of any rank, which has waited least for the others."""
        weights[0].item()  # the host waits for the gather
        return self._ranks.min([int(1e6 * (time.perf_counter() - start))])[0]

    def _weights(self) -> torch.Tensor:
        """``offload_states`` gives the buffer new memory, so no view of it is kept."""
        weights: torch.Tensor = self._optimizer.bit16_groups_flat[self._index].data
        return weights

    def _own(self, weights: torch.Tensor) -> torch.Tensor:
        return weights.view(size_of(self._process_group), -1)[dist.get_rank(self._process_group)]


def _spare_bytes() -> int:
    """Under the peak so far. A CPU keeps no such record."""
    if get_accelerator().is_synchronized_device():
        return _NO_LIMIT
    allocated, peak = allocated_bytes()
    return peak - allocated
