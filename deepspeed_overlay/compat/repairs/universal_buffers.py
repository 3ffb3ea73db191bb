"""Loading a universal checkpoint leaves the model's buffers, such as batch statistics, as they were."""

from pathlib import Path
from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from ...fixes.repairs.universal_frozen import restore
from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "universal_buffers",
    "a universal checkpoint doesn't restore buffers",
    {"runtime/engine.py": "_load_checkpoint"},
    last="0.19.9",
)


@REPAIR.seams.around(DeepSpeedEngine, "_load_checkpoint")
def _load_checkpoint(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    path, client_state = stock(self, *args, **kwargs)
    is_universal = path is not None and self.load_universal_checkpoint()
    if is_universal and restore(self, Path(path).parent, dict(self.module.named_buffers())):
        REPAIR.log_effect()
    return path, client_state
