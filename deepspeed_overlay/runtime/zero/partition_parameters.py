"""Seams in DeepSpeed's ``partition_parameters.py``."""

from typing import Any

from deepspeed.runtime.zero.partition_parameters import Init

from ...fixes.common.memory_budget import make_room_to_gather
from ...fixes.common.rank_check import sign_in
from ...fixes.zero3.param import evict, hand_to_deepspeed
from ...seams import ANY, RELEASE, Stock


@ANY.around(Init, "__init__")
def initialize(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    sign_in()
    self.module = None  # every weight holds this object, and nothing reads the attribute


@RELEASE.around(Init, "_partition_param")
def _partition_param(stock: Stock, self: Any, param: Any, *args: Any, **kwargs: Any) -> None:
    hand_to_deepspeed(param)
    stock(self, param, *args, **kwargs)


@RELEASE.around(Init, "_all_gather")
def _all_gather(stock: Stock, self: Any, param_list: list[Any], *args: Any, **kwargs: Any) -> Any:
    evict(param_list)  # or they would be held twice
    make_room_to_gather(param_list)
    return stock(self, param_list, *args, **kwargs)
