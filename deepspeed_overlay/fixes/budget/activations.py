# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Spares checkpointed blocks their recomputation, for as many of them as fit in each micro-batch.

Each rank decides alone, so the decision must change no collective. A block's saved tensors are kept only if its
recomputation would send nothing. Any other block is recomputed, and only its matrix products are kept.

Whatever is kept can be dropped at any time, since checkpointing is still there to recompute it.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..common import torch_private
from ..common.memory_budget import MemoryBudget, size_of_batch
from .late_changes import BufferWatch, Modules, WeightSample, have_weights_changed
from .products import Products
from .saved_tensors import SavedTensors, ViewFinder
from .trial import Trial, has_only_plain_tensors
from .wrappers import unwrap, wrap

_MOST_TRIALS = 8  # steps in which it isn't recomputed, after which a block is taken not to be checkpointed
_SAVED_BYTES_PER_PRODUCT_BYTE = 2  # a guess, until a block's saved tensors have been kept once

_Context = contextlib.AbstractContextManager[Any]


class _Case(NamedTuple):
    """The circumstances for which a block has a trial of its own."""

    block_id: int
    is_in_training_mode: bool
    may_skip_recomputing: bool  # else only its products can be kept


@dataclass
class _Record:
    """What is known of a block in one case."""

    may_keep: bool | None = None  # None until Note [Trial] has a verdict
    steps_with_a_trial: set[int] = field(default_factory=set)
    most_bytes: int = 0  # that one call has needed
    is_a_guess: bool = True  # ``most_bytes`` is an estimate until the block has been kept once


class Activations:
    """The activations that one engine keeps, and what it has learned about its blocks."""

    def __init__(
        self,
        blocks: Sequence[torch.nn.Module],
        budget: MemoryBudget,
        view_finder_of: Callable[[Modules], ViewFinder | None],
    ) -> None:
        """``view_finder_of`` gives None for a running block whose recomputation may have collectives."""
        # These count the latest forward's blocks that have passed their trials.
        self.blocks_kept = self.blocks_run = self.bytes_kept = 0
        self._blocks, self._budget, self._view_finder_of = blocks, budget, view_finder_of
        self._records: dict[_Case, _Record] = {}
        self._communicating: set[int] = set()  # the ids of blocks that have made collectives of their own
        self._kept: list[weakref.ref[SavedTensors | Products]] = []  # the oldest first
        self._for_recomputation: Any = WeakIdKeyDictionary()  # by the storage of a block's input, and then by block
        self._weights_at_forward: weakref.WeakKeyDictionary[Any, WeightSample] = weakref.WeakKeyDictionary()
        self._may_keep = self._is_full = False  # in the latest forward
        self._forwards = self._releases = self._dispatch_modes = 0
        self._most_held_bytes = self.wanted_bytes = self._wanted_in_this_pass = 0
        budget.spenders.add(self)

    def begin_forward(self) -> None:
        """Wraps the blocks, unless the process compiles. The first forward runs unwrapped, to show whether it does."""
        self._forwards += torch.is_grad_enabled()
        self._may_keep = torch.is_grad_enabled() and self._forwards > 1 and not torch_private.compiler_in_use()
        if not self._may_keep:
            self._make_room()
            return
        self._dispatch_modes = torch_private.count_dispatch_modes()
        self._is_full = False
        self.blocks_kept = self.blocks_run = self.bytes_kept = self._wanted_in_this_pass = 0
        for block in self._blocks:
            wrap(block, self)

    def begin_backward(self) -> None:
        """A recomputation would use the weights as they are now, and the script may have edited them since forward."""
        if have_weights_changed(list(self._weights_at_forward.values())):
            self._drop_down_to(0)

    def release(self) -> None:
        """Drops everything, and leaves the blocks as they were."""
        self._drop_down_to(0)
        self._for_recomputation.clear()
        self._releases += 1
        for block in self._blocks:
            unwrap(block)

    def held_bytes(self) -> int:
        return sum([kept.nbytes for reference in self._kept if (kept := reference()) is not None])

    def read_and_reset_peak(self) -> int:
        most, self._most_held_bytes = self._most_held_bytes, self.held_bytes()
        return most

    def around(self, block: Any, inputs: list[torch.Tensor]) -> _Context:
        """The context for one call of ``block``."""
        by_block = self._for_recomputation.setdefault(inputs[0].untyped_storage(), {})
        # A recomputation is matched with its forward by the input. It can't be if two calls have had the same one.
        is_repeated, of_forward, by_block[id(block)] = id(block) in by_block, by_block.get(id(block)), None
        if torch_private.in_backward():
            return self._replaying(of_forward)
        # Reentrant checkpointing switches gradients off. The selective kind has a dispatch mode, and is left alone.
        may_be_checkpointed = not torch.is_grad_enabled() or torch_private.may_have_saving_hooks()
        is_left_alone = torch_private.count_dispatch_modes() != self._dispatch_modes or torch_private.compiler_in_use()
        if is_repeated or is_left_alone or not (self._may_keep and may_be_checkpointed):
            return contextlib.nullcontext()
        self._budget.expect_also(size_of_batch(inputs[0], ("the input of a block",)))
        self._make_room()
        may_skip = torch_private.is_checkpointing() and id(block) not in self._communicating
        modules = list(block.modules())  # only once, since a block with adapters has many
        find_view = self._view_finder_of(modules) if may_skip else None
        record = self._records.setdefault(_Case(id(block), block.training, find_view is not None), _Record())
        if record.may_keep is None and len(record.steps_with_a_trial) < _MOST_TRIALS and has_only_plain_tensors(block):
            record.steps_with_a_trial.add(self._releases)
            on_communication = None if find_view is None else functools.partial(self._communicating.add, id(block))
            by_block[id(block)] = record, (trial := Trial(block, on_communication))
            return self._trying(record, trial, keeps_saved_tensors=find_view is not None)
        self.blocks_run += bool(record.may_keep)
        self._wanted_in_this_pass += record.most_bytes
        self.wanted_bytes = max(self.wanted_bytes, self._wanted_in_this_pass)
        if not record.may_keep or self._is_full or not self._room():
            return contextlib.nullcontext()
        params = [param for module in modules for param in module._parameters.values() if param is not None]
        if find_view is None:
            by_block[id(block)] = record, (products := Products())
            return self._keeping(modules, params, record, products)
        uncounted = [tensor.untyped_storage().data_ptr() for tensor in (*inputs, *params)]
        return self._keeping(modules, params, record, SavedTensors(find_view, uncounted))

    @contextlib.contextmanager
    def _trying(self, record: _Record, trial: Trial, keeps_saved_tensors: bool) -> Iterator[None]:
        with trial.recording():
            yield
        record.most_bytes = trial.forward.nbytes * (_SAVED_BYTES_PER_PRODUCT_BYTE if keeps_saved_tensors else 1)

    @contextlib.contextmanager
    def _keeping(
        self, modules: Modules, params: list[Any], record: _Record, kept: SavedTensors | Products
    ) -> Iterator[None]:
        """While it runs, a block holds no more than its recomputation would. So it is weighed only afterwards."""
        collectives, buffers = torch_private.count_collectives(), BufferWatch(modules)
        is_worth_keeping = False
        try:
            with kept.recording():
                yield
            self._note_size(record, kept.nbytes)
            record.may_keep = not buffers.have_changed()
            if isinstance(kept, SavedTensors) and torch_private.count_collectives() != collectives:
                self._communicating.add(id(modules[0]))
            elif record.may_keep:
                self._is_full = (held := self.held_bytes() + kept.nbytes) > self._room()
                is_worth_keeping = not self._is_full
        finally:
            if not is_worth_keeping:
                kept.drop()
        if is_worth_keeping:
            self._kept = [*(reference for reference in self._kept if reference()), weakref.ref(kept)]
            self._weights_at_forward[kept] = WeightSample(params)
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
                record.may_keep = replay.has_passed and record.may_keep is not False

    def _note_size(self, record: _Record, nbytes: int) -> None:
        """A guess that is too high would go on reserving room which the budget's other uses could have."""
        if record.is_a_guess:
            self._wanted_in_this_pass += nbytes - record.most_bytes
            self.wanted_bytes, record.most_bytes, record.is_a_guess = self._wanted_in_this_pass, nbytes, False
        record.most_bytes = max(record.most_bytes, nbytes)

    def _room(self) -> int:
        if self._may_keep and self._budget.is_in_a_larger_pass:
            return 0
        return max(0, self._budget.room() - self._budget.bytes_for_weights - self._budget.bytes_for_optimizer_state)

    def _make_room(self) -> None:
        """What was kept before a larger pass is no part of its peak."""
        if (room := self._room()) < self.held_bytes():
            self._drop_down_to(room)
            self._budget.forget_peak()

    def _drop_down_to(self, nbytes: int) -> None:
        while self._kept and self.held_bytes() > nbytes:
            if (kept := self._kept.pop()()) is not None:
                kept.drop()
                self._weights_at_forward.pop(kept, None)
