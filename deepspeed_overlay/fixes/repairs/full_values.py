# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets DeepSpeed's ``safe_set_full_*`` take a ZeRO-3 weight whose size the ranks don't divide."""

from typing import Any

import torch
from deepspeed import comm as dist


def padded(value: torch.Tensor, param: Any) -> torch.Tensor:
    """Flat, and as long as all of the weight's partitions together."""
    padding = param.padding_size() if value.numel() == param.ds_numel else 0
    return torch.nn.functional.pad(value.flatten(), (0, padding)) if padding else value.flatten()


def own_part(value: torch.Tensor, param: Any) -> torch.Tensor:
    size = param.partition_numel()
    return padded(value, param).narrow(0, size * dist.get_rank(param.ds_process_group), size)
