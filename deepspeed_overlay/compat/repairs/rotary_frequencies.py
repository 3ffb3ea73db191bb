"""The engine casts every buffer to the training dtype, rotary frequencies among them. DeepSpeed 8066.

In bf16 those are off by up to 0.4%, which is radians at a position in the thousands. The model then trains on other
positions than it was pretrained on, or will be served with. The repair serves the models of transformers, which cast
the angles back. Other models may count on the buffer's dtype.
"""

from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "rotary_frequencies",
    "the engine rounds a transformers model's rotary frequencies (inv_freq) to 16 bits",
    {"runtime/engine.py": "_configure_distributed_model"},
    last="0.19.1",
)


@REPAIR.seams.around(DeepSpeedEngine, "_configure_distributed_model")
def keeping_their_dtype(stock: Stock, self: Any, model: Any) -> None:
    frequencies = [
        (module, name, buffer)
        for module in model.modules()
        if type(module).__module__.startswith("transformers.")
        for name, buffer in module._buffers.items()
        if name.endswith("inv_freq") and buffer is not None and buffer.dtype is torch.float32
    ]
    stock(self, model)
    for module, name, buffer in frequencies:
        if (cast := module._buffers[name]).dtype is not buffer.dtype:
            REPAIR.log_effect()
            module._buffers[name] = buffer.to(cast.device)
