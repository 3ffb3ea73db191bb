"""Seam in DeepSpeed's ``runtime/config.py``: read the ``zero_overlay`` block."""

from typing import Any

from deepspeed.runtime.config import DeepSpeedConfig

from ..fixes.common.config import read_overlay_config
from ..seams import ANY, Stock


@ANY.around(DeepSpeedConfig, "_initialize_params")
def _initialize_params(stock: Stock, self: Any, param_dict: dict[str, Any]) -> None:
    stock(self, param_dict)
    self.zero_overlay = read_overlay_config(param_dict)
