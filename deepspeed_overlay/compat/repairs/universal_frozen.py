"""Loading a universal checkpoint restores only the weights that the optimizer holds. DeepSpeed 6691."""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from ...fixes.repairs.universal_frozen import restore_frozen_weights
from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "universal_frozen",
    "a universal checkpoint doesn't restore frozen weights",
    {"runtime/engine.py": "_load_checkpoint _get_zero_frozen_param_attributes"},
)


@REPAIR.seams.around(DeepSpeedEngine, "_load_checkpoint")
def _load_checkpoint(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    path, client_state = stock(self, *args, **kwargs)
    if path is not None and self.load_universal_checkpoint() and restore_frozen_weights(self, path):
        REPAIR.log_effect()
    return path, client_state
