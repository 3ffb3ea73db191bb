# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Stops a job in which a weight gets gradients that ZeRO will never apply.

ZeRO leaves out of its partitions every weight that is frozen when the engine is built, even if the optimizer has it.
"""

from typing import Any


def note_frozen_weights(engine: Any, optimizer: Any) -> None:
    """Call with the script's optimizer, before ZeRO wraps it."""
    groups = getattr(optimizer, "param_groups", ())
    engine._left_out_of_zero = [param for group in groups for param in group["params"] if not param.requires_grad]


def refuse_thawed_weights(engine: Any) -> None:
    """Call after each backward."""
    for param in vars(engine).get("_left_out_of_zero", ()):
        if param.grad is not None and param.requires_grad:
            raise RuntimeError(
                f"The weight {engine.param_names.get(param, 'that was unfrozen')} has a gradient, but it was frozen "
                "at deepspeed.initialize(), so ZeRO will never update it. Leave it trainable until initialize() has "
                "returned and freeze it then, or build a new engine when you unfreeze it."
            )
