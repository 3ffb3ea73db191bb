# SPDX-License-Identifier: Apache-2.0
"""Whether a tensor has its memory to itself."""

import torch


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether another tensor, such as a view that autograd has saved, lives in the storage of ``tensor``."""
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # type: ignore[attr-defined]  # it, and ``storage``
