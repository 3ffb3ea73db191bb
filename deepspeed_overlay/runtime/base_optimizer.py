"""Seam in DeepSpeed's ``runtime/base_optimizer.py``. The logic is in ``hook_watch``."""

from typing import Any

from deepspeed.runtime.base_optimizer import ZeROOptimizer

from ..seams import Stock, around, unset_by_default

unset_by_default(ZeROOptimizer, "hook_watch")


@around(ZeROOptimizer, "clear_backward_seen_flag")
def clear_backward_seen_flag(stock: Stock, self: Any) -> None:
    stock(self)
    if self.hook_watch is not None:
        self.hook_watch.begin_forward()
