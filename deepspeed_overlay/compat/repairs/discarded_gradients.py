"""Tells the repairs that keep a ZeRO-1/2 step's gradients for a further backward when the script doesn't want them.

On stock that backward replaces them, which is right if the script has zeroed them. DeepSpeed can't see the
``zero_grad`` of a module or of the script's own optimizer. A GAN uses those on the gradients that the generator's
backward has left in the discriminator, so gradients from another engine's backward count as zeroed too.
"""

import weakref
from collections.abc import Callable
from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ...seams import Seams, Stock


def on_discarded_gradients(seams: Seams, discard: Callable[[Any], None]) -> None:
    """Declares seams that call ``discard`` with the optimizer."""
    in_backward: list[Any] = []  # the engines whose backward() is running
    reached_by_another: weakref.WeakSet[Any] = weakref.WeakSet()

    @seams.around(DeepSpeedZeroOptimizer, "zero_grad")
    def of_the_optimizer(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        discard(self)

    @seams.around(DeepSpeedEngine, "zero_grad")
    def of_the_engine(stock: Stock, self: Any) -> None:
        stock(self)
        if isinstance(self.optimizer, DeepSpeedZeroOptimizer):
            discard(self.optimizer)

    older = seams.up_to("0.19.9", since=seams.oldest)  # the newest release keeps such gradients on stock too

    @older.around(DeepSpeedEngine, "allreduce_gradients")
    def noting_whose_backward(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if in_backward and self not in in_backward and isinstance(self.optimizer, DeepSpeedZeroOptimizer):
            reached_by_another.add(self)

    @older.around(DeepSpeedEngine, "backward")
    def backward(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
        if self in reached_by_another:
            reached_by_another.remove(self)
            discard(self.optimizer)
        in_backward.append(self)
        try:
            return stock(self, *args, **kwargs)
        finally:
            in_backward.pop()
