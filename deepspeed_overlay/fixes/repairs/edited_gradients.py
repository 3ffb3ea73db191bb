# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes clipping use the norm of an offloaded gradient that the script has set.

With offload, DeepSpeed takes each gradient's norm as it leaves the device, before a script can edit it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

_WAS_SET = "ds_gradient_was_set"


def note_set_gradient(param: Any) -> None:
    vars(param)[_WAS_SET] = True


def refresh_norms(optimizer: Any, params: Iterable[Any], masters: Sequence[torch.Tensor]) -> bool:
    """Call before the norms of ``params`` are added up. ``masters`` are the flat partitions. Says if any was set."""
    edited = [optimizer.get_param_id(param) for param in params if vars(param).pop(_WAS_SET, False)]
    for number in edited:
        group, *_, place, numel = optimizer.grad_position[number]
        if (gradients := masters[group].grad) is not None:  # else they are on NVMe
            own = gradients[place : place + numel]
            optimizer.norm_for_param_grads[number] = torch.linalg.vector_norm(own, dtype=torch.float64)
    return bool(edited)
