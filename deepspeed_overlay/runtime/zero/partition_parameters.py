"""Seams in DeepSpeed's ``partition_parameters.py``. The logic is in ``weight_states`` and ``engine_ownership``."""

from typing import Any

from deepspeed.runtime.zero.partition_parameters import Init

from ...seams import Stock, around
from .rank_agreement import sign_in


@around(Init, "__init__")
def initialize(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    sign_in()
    self.module = None  # every weight holds this object, and nothing reads the attribute


@around(Init, "_partition_param")
def _partition_param(stock: Stock, self: Any, param: Any, *args: Any, **kwargs: Any) -> None:
    if hasattr(param, "ds_residence"):
        param.ds_residence.disown()
    stock(self, param, *args, **kwargs)
