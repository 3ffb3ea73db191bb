# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The types of DeepSpeed's objects. DeepSpeed adds its attributes at run time, and so declares none of them."""

from typing import Any

import torch


class Zero3Param(torch.nn.Parameter):
    """A parameter that ZeRO-3 has sharded. This class serves annotations only, and has no instances."""

    ds_id: int  # the same on every rank
    ds_shape: torch.Size
    ds_numel: int
    ds_numel_aligned: int  # with the padding that gives every rank an equal shard
    ds_tensor: torch.Tensor  # this rank's shard
    ds_process_group: Any
    ds_secondary_tensor: torch.Tensor | None  # hpZ's shard, which is gathered within a node
    ds_zero_param_process_group: Any  # hpZ's group, or None
    ds_status: Any
    ds_persist: bool  # it is small enough to stay gathered until the optimizer steps
    ds_active_sub_modules: set[int]  # the ids of the calls that are using it
    is_external_param: bool  # a module has returned it to its caller
    all_gather: Any
    partition: Any
    partition_numel: Any
    ds_summary: Any
    # The fixes add these.
    ds_gathered: Any  # its GatherState, from the first gather on
    ds_keeps_stock_bits: bool  # whether its linear layer must launch the kernels that DeepSpeed's would
    ds_module_hooks: Any  # a weak reference to the ModuleHooks that gather it
