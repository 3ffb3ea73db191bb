# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Simple questions about a parameter that ZeRO-3 has sharded."""

import functools

import torch
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from .upstream_types import Zero3Param

AVAILABLE, NOT_AVAILABLE = ZeroParamStatus.AVAILABLE, ZeroParamStatus.NOT_AVAILABLE


def is_gathered(param: Zero3Param) -> bool:
    """Whether DeepSpeed and the script find it gathered."""
    return param.ds_status is not NOT_AVAILABLE


def gathered_bytes(param: Zero3Param) -> int:
    return param.ds_numel * param.ds_tensor.element_size()


def gather_dtype(param: Zero3Param) -> torch.dtype:
    """The dtype in which its shards are sent. Under autocast that may be narrower than their own."""
    dtype: torch.dtype = partition_parameters.get_allgather_dtype(param, param.ds_tensor)
    return dtype


@functools.cache
def no_data(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The empty tensor that DeepSpeed leaves in a released parameter."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)
