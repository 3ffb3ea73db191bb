# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Shortens DeepSpeed's walks over a ZeRO-3 model, before each forward and each update, while the device has no work.

torch's own walk makes a name for each module, and hands both up through a generator for each level above it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from ..common.torch_private import compiler_in_use

_NOT_AVAILABLE = ZeroParamStatus.NOT_AVAILABLE


def modules_of(model: Any) -> Iterable[Any]:
    """As ``model.modules()``."""
    if not (torch.compiler.is_compiling() or compiler_in_use()) and _is_torchs(model, "modules", "named_modules"):
        found = {model: None}
        _add_descendants(model, found)
        kinds: set[Any] = set(map(type, found))
        if all(kind.named_modules is torch.nn.Module.named_modules for kind in kinds):
            return found
    own: Iterable[Any] = model.modules()
    return own


def has_nothing_to_release(model: Any) -> bool:
    """As far as a quick look can tell. A model may list other weights than its modules hold."""
    if not _is_torchs(model, "named_parameters"):
        return False
    params = [param for _, param in model.ds_external_parameters()]
    for module in modules_of(model):
        if module._parameters:
            params += module._parameters.values()
    return all([p is None or (p.ds_status is _NOT_AVAILABLE and not p.ds_active_sub_modules) for p in params])


def _add_descendants(module: Any, found: dict[Any, None]) -> None:
    for child in module._modules.values():
        if child is not None and child not in found:
            found[child] = None
            if child._modules:
                _add_descendants(child, found)


def _is_torchs(model: Any, *methods: str) -> bool:
    """Whether neither its class nor the script has replaced them."""
    return all(getattr(getattr(model, name), "__func__", None) is getattr(torch.nn.Module, name) for name in methods)
