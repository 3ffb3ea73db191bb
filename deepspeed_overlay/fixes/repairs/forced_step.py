# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gives a ZeRO-1/2 step its gradients when no backward knew that it was the step's last.

A script may call ``set_gradient_accumulation_boundary(True)`` after its last backward, or skip a micro-batch's
backward and not its ``step``. Only a last backward hands the sums to the update. Without one the update fails, or with
offload leaves them out.
"""

from typing import Any


def note_reduction(engine: Any) -> None:
    """Call as ``allreduce_gradients`` ends, if the optimizer is ZeRO-1/2's own and no subclass."""
    engine.optimizer._has_unfinished_sums = not engine.is_gradient_accumulation_boundary()


def note_epilogue(optimizer: Any) -> None:
    """Call in the optimizer's epilogue, by which ``coalesce_grad_reduction`` finishes the sums too."""
    optimizer._has_unfinished_sums = False


def finish_the_sums(engine: Any) -> bool:
    """Call before the update. Returns whether it had to end a last backward, as one that reaches no weight."""
    optimizer = engine.optimizer
    if not vars(optimizer).get("_has_unfinished_sums"):
        return False
    # ZeRO-2 has no gradient left to send, and has freed the contiguous bucket that its epilogue would look in.
    is_contiguous = optimizer.contiguous_gradients
    optimizer.contiguous_gradients = is_contiguous and not optimizer.partition_gradients
    try:
        engine.allreduce_gradients()
    finally:
        optimizer.contiguous_gradients = is_contiguous
    return True
