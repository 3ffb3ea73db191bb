"""Labels checkpointing's recomputations in a trace, and measures the activations that would spare them."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..fixes.budget.wrappers import unwrap, wrap
from ..fixes.common import torch_private
from ..fixes.common.blocks import blocks_of
from ..fixes.common.memory import allocated_bytes
from . import RECOMPUTATION_LABEL


class Recomputations:
    """The recomputations of one engine's blocks, from this object's creation until ``close``."""

    def __init__(self, engine: Any) -> None:
        """A budget has wrappers of its own on the blocks, and compiled code would be compiled again for ours."""
        is_left_alone = vars(engine).get("_spending") is not None or torch_private.compiler_in_use()
        self._blocks = weakref.WeakSet(() if is_left_alone else blocks_of(engine.module))
        self._most_bytes: dict[int, int] = {}  # that one recomputation has allocated, by the id of its block
        for block in self._blocks:
            wrap(block, self)

    def nbytes(self) -> int:
        return sum(self._most_bytes.values())

    def around(self, block: Any, inputs: list[torch.Tensor]) -> contextlib.AbstractContextManager[Any]:
        return self._measuring(id(block)) if torch_private.in_backward() else contextlib.nullcontext()

    def close(self) -> None:
        for block in self._blocks:
            unwrap(block)

    @contextlib.contextmanager
    def _measuring(self, block_id: int) -> Iterator[None]:
        before, _ = allocated_bytes()
        try:
            with torch.profiler.record_function(RECOMPUTATION_LABEL):
                yield
        finally:  # checkpointing ends a recomputation with an exception
            self._most_bytes[block_id] = max(self._most_bytes.get(block_id, 0), allocated_bytes()[0] - before)
