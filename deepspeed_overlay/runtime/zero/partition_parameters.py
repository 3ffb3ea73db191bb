"""Seams in DeepSpeed's ``partition_parameters.py``."""

from typing import Any

from deepspeed.runtime.zero.partition_parameters import Init

from ...fixes.common.rank_check import sign_in
from ...seams import Stock, around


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
