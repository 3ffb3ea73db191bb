# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gives each ``loss.backward()`` one prologue and one epilogue, however forwards and backwards are paired.

DeepSpeed runs the prologue once per forward, and queues the epilogue once after the last forward. So a second backward
ends with its gradients half reduced, and one through two forwards is taken for the retry of one that failed.
"""

import weakref
from typing import Any

from deepspeed.runtime.base_optimizer import ZeROOptimizer

from ..common import torch_private


def begin_every_backward(engine: Any, manager: Any) -> None:
    """``manager`` runs the engine's hooks on the outputs of one forward."""
    if (
        not isinstance(engine.optimizer, ZeROOptimizer)
        or engine.pipeline_parallelism
        or engine.is_deepcompile_enabled()
    ):
        return  # these pair them in their own way
    own_manager: Any = weakref.ref(manager)  # the compiler of torch 2.6 fails on a proxy
    prologue, first = manager.preprocess_once_fn, True

    def begin() -> None:
        nonlocal first
        own_manager().preprocess_done = False
        was_first, first, backward = first, False, torch_private.backward_id()
        if not torch_private.backward_accumulates():  # torch.autograd.grad(), which gives no weight a gradient
            if was_first:
                prologue()
        elif vars(engine).get("_backward_begun") != backward:
            engine._backward_begun = backward
            engine.optimizer._backward_hook_state.post_backward_callback_queued = False
            prologue()

    manager.preprocess_once_fn = begin
