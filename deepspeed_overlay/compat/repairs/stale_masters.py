"""Without ZeRO, a load that leaves the optimizer's state leaves its fp32 master weights too."""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "stale_masters",
    "at stage 0 in 16 bits, the first step undoes a load with load_optimizer_states=False",
    {"runtime/engine.py": "_load_checkpoint"},
)


@REPAIR.seams.around(DeepSpeedEngine, "_load_checkpoint")
def refreshing_the_masters(stock: Stock, self: Any, *args: Any, **options: Any) -> Any:
    path, client_state = stock(self, *args, **options)
    is_refreshed = options.get("load_optimizer_states", True) or options.get("load_module_only")
    if path and not (is_refreshed or self.zero_optimization()) and hasattr(self.optimizer, "refresh_fp32_params"):
        REPAIR.log_effect()
        self.optimizer.refresh_fp32_params()
    return path, client_state
