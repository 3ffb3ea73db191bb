"""Seam in DeepSpeed's ``runtime/engine.py``: attach each fix to the optimizers that it fits."""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from ..seams import Stock, around
from .zero.gather_setup import attach_gather_schedule
from .zero.gradient_release import attach_gradient_release
from .zero.ring_reduction import attach_ring_reduction


@around(DeepSpeedEngine, "_configure_zero_optimizer")
def _configure_zero_optimizer(stock: Stock, self: Any, optimizer: Any) -> Any:
    zero_optimizer = stock(self, optimizer)
    attach_ring_reduction(self, zero_optimizer)
    attach_gather_schedule(self, zero_optimizer)
    attach_gradient_release(self, zero_optimizer)
    return zero_optimizer
