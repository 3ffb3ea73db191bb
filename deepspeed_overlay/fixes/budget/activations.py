# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Spares checkpointed blocks their recomputation, for as many of them as fit in each micro-batch.

Each rank decides alone, so the decision must change no collective. A block's saved tensors are kept only if its
recomputation would send nothing. Any other block is recomputed, and only its matrix products are kept.

Whatever is kept can be dropped at any time, since checkpointing is still there to recompute it.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..common import torch_private
from ..common.memory_budget import MemoryBudget, size_of_batch
from .products import Products
from .saved_tensors import SavedTensors, Unpinner
from .trial import Trial
from .wrappers import unwrap, wrap

_MOST_TRIALS = 8  # without a recomputation, after which a block is taken not to be checkpointed
_SAVED_BYTES_PER_PRODUCT_BYTE = 2  # a guess, until a block's saved tensors have been kept once

_Context = contextlib.AbstractContextManager[Any]


@dataclass
class _Record:
    """What is known of one block, in one mode and with one way of keeping."""

    may_keep: bool | None = None  # None until Note [Trial] has a verdict
    trials: int = 0
    most_bytes: int = 0  # that one call has needed


class Activations:
    """The activations that one engine keeps, and what it has learned about its blocks."""

    def __init__(
        self,
        blocks: Sequence[torch.nn.Module],
        budget: MemoryBudget,
        unpinner_of: Callable[[Any], Unpinner | None],
    ) -> None:
        """``unpinner_of`` gives None for a running block whose recomputation may have collectives."""
        self.blocks_kept = self.blocks_run = self.bytes_kept = 0  # in the latest forward
        self._blocks, self._budget, self._unpinner_of = blocks, budget, unpinner_of
        self._records: dict[tuple[int, bool, bool], _Record] = {}
        self._communicating: set[int] = set()  # the ids of blocks that have made collectives of their own
        self._kept: list[weakref.ref[SavedTensors | Products]] = []  # the oldest first
        self._for_recomputation: Any = WeakIdKeyDictionary()  # by the storage of a block's input, and then by block
        self._is_training = self._is_full = False  # in the latest forward
        self._most_held_bytes = self.wanted_bytes = self._wanted_in_this_pass = 0
        budget.spenders.add(self)

    def begin_forward(self) -> None:
        """Compiled code would be compiled again for our wrappers."""
        self._is_training = torch.is_grad_enabled() and not torch_private.compiler_in_use()
        if not self._is_training:
            self._drop_down_to(self._room())
            return
        self._is_full = False
        self.blocks_kept = self.blocks_run = self.bytes_kept = self._wanted_in_this_pass = 0
        for block in self._blocks:
            wrap(block, self)

    def release(self) -> None:
        """Drops everything, and leaves the blocks as they were."""
        self._drop_down_to(0)
        self._for_recomputation.clear()
        for block in self._blocks:
            unwrap(block)

    def held_bytes(self) -> int:
        return sum([kept.nbytes for reference in self._kept if (kept := reference()) is not None])

    def take_most_held_bytes(self) -> int:
        most, self._most_held_bytes = self._most_held_bytes, self.held_bytes()
        return most

    def around(self, block: Any, inputs: list[torch.Tensor]) -> _Context:
        """The context for one call of ``block``."""
        by_block = self._for_recomputation.setdefault(inputs[0].untyped_storage(), {})
        if torch_private.in_backward():
            return self._replaying(by_block.pop(id(block), None))
        # A recomputation is matched with its forward by the input. It can't be if two calls have had the same one.
        is_repeated, by_block[id(block)] = id(block) in by_block, None
        if (
            is_repeated
            or not self._is_training
            or (torch.is_grad_enabled() and not torch_private.may_have_saving_hooks())
        ):
            return contextlib.nullcontext()
        self._budget.expect_also(size_of_batch([("the input of a block", inputs[0])]))
        self._drop_down_to(self._room())
        may_skip = torch_private.is_checkpointing() and id(block) not in self._communicating
        unpin = self._unpinner_of(block) if may_skip else None
        record = self._records.setdefault((id(block), block.training, unpin is None), _Record())
        if record.may_keep is None and record.trials < _MOST_TRIALS:
            record.trials += 1
            by_block[id(block)] = record, (trial := Trial(block, sees_sharded_weights=unpin is not None))
            return self._trying(record, trial, keeps_saved_tensors=unpin is not None)
        self.blocks_run += bool(record.may_keep)
        self._wanted_in_this_pass += record.most_bytes
        self.wanted_bytes = max(self.wanted_bytes, self._wanted_in_this_pass)
        if not record.may_keep or self._is_full or not self._room():
            return contextlib.nullcontext()
        if unpin is None:
            by_block[id(block)] = record, (products := Products())
            return self._keeping(block, record, products)
        free_storages = [tensor.untyped_storage().data_ptr() for tensor in (*inputs, *block.parameters())]
        return self._keeping(block, record, SavedTensors(unpin, free_storages))

    @contextlib.contextmanager
    def _trying(self, record: _Record, trial: Trial, keeps_saved_tensors: bool) -> Iterator[None]:
        with trial.recording():
            yield
        record.most_bytes = trial.forward.product_bytes * (_SAVED_BYTES_PER_PRODUCT_BYTE if keeps_saved_tensors else 1)

    @contextlib.contextmanager
    def _keeping(self, block: Any, record: _Record, kept: SavedTensors | Products) -> Iterator[None]:
        """While it runs, a block holds no more than its recomputation would. So it is weighed only afterwards."""
        collectives, buffers = torch_private.count_collectives(), _versions_of_buffers(block)
        is_worth_keeping = False
        try:
            with kept.recording():
                yield
            record.most_bytes = max(record.most_bytes, kept.nbytes)
            record.may_keep = _versions_of_buffers(block) == buffers
            if isinstance(kept, SavedTensors) and torch_private.count_collectives() != collectives:
                self._communicating.add(id(block))
            elif record.may_keep:
                self._is_full = (held := self.held_bytes() + kept.nbytes) > self._room()
                is_worth_keeping = not self._is_full
        finally:
            if not is_worth_keeping:
                kept.drop()
        if is_worth_keeping:
            self._kept = [*(reference for reference in self._kept if reference()), weakref.ref(kept)]
            self._most_held_bytes = max(self._most_held_bytes, held)
            self.blocks_kept, self.bytes_kept = self.blocks_kept + 1, self.bytes_kept + kept.nbytes

    @contextlib.contextmanager
    def _replaying(self, of_forward: tuple[_Record, Trial | Products] | None) -> Iterator[None]:
        if of_forward is None:
            yield
            return
        record, replay = of_forward
        try:
            with replay.replaying():
                yield
        finally:
            if isinstance(replay, Trial):
                record.may_keep = replay.has_passed

    def _room(self) -> int:
        return max(0, self._budget.room() - self._budget.bytes_for_weights)

    def _drop_down_to(self, nbytes: int) -> None:
        while self._kept and self.held_bytes() > nbytes:
            if (kept := self._kept.pop()()) is not None:
                kept.drop()


def _versions_of_buffers(block: Any) -> list[tuple[int, int]]:
    return [(id(buffer), torch_private.version_of(buffer)) for buffer in block.buffers() if not buffer.is_inference()]
