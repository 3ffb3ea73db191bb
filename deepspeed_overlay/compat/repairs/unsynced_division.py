"""``engine.backward()`` divides the loss by the accumulation only if it also reduces the gradients."""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "unsynced_division",
    "a backward under no_sync(), or in a pipeline, doesn't divide the loss by the accumulation",
    {"runtime/engine.py": "DeepSpeedEngine.backward _backward_prologue .inside_no_sync_ctxt"},
    first="0.16.4",
    last="0.18.2",
)


def _divide_unless_stock_will(stock_signature: tuple[str, ...]) -> Stock:
    def backward(stock: Stock, self: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        asked = {**dict(zip(stock_signature, args, strict=False)), **kwargs}.get("scale_wrt_gas", True)
        divides = asked if self.scale_wrt_gas is None else self.scale_wrt_gas
        reduces = self.enable_backward_allreduce and not self.inside_no_sync_ctxt
        if divides and not reduces and self.gradient_accumulation_steps() > 1:
            REPAIR.log_effect()
            loss = self._scale_loss_by_gas(loss.float())
        return stock(self, loss, *args, **kwargs)

    return backward


REPAIR.seams.up_to("0.16.4", since=REPAIR.first).around(DeepSpeedEngine, "backward")(
    _divide_unless_stock_will(("release_loss", "retain_graph", "scale_wrt_gas"))
)
REPAIR.seams.up_to("0.18.2", since="0.16.5").around(DeepSpeedEngine, "backward")(
    _divide_unless_stock_will(("retain_graph", "scale_wrt_gas"))
)
