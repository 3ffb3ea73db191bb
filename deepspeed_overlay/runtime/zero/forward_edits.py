# SPDX-License-Identifier: Apache-2.0
"""Finds the ZeRO-3 weights that a module changes during its forward, as pruning masks do.

The change is made to a gathered copy. Backward sees it only through a saved view, which must then stay as it is. An
edit through ``.data`` leaves no trace but the numbers, so each weight's norm is compared around its first call.
"""

from collections.abc import Iterable
from typing import Any

import torch
from deepspeed.utils import logger


class ForwardEdits:
    def __init__(self) -> None:
        self.edited: set[int] = set()
        self._checked: set[int] = set()

    def before(self, params: Iterable[Any]) -> list[tuple[Any, torch.Tensor]]:
        new = [param for param in params if param.ds_id not in self._checked]
        if not new:
            return []
        self._checked.update(param.ds_id for param in new)
        return [(param, _norm(param)) for param in new if param.is_floating_point() and param.element_size() > 1]

    def after(self, module: Any, norms: list[tuple[Any, torch.Tensor]]) -> None:
        for param, norm in norms:
            if norm.isfinite() and not torch.equal(_norm(param), norm):
                self.edited.add(param.ds_id)
                logger.warning(
                    f"{type(module).__name__} changes a weight during forward. ZeRO-3 drops such a change when it "
                    "releases the weight, and zero_overlay.event_release does so sooner than stock DeepSpeed."
                )


def _norm(param: Any) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(param.data, dtype=torch.promote_types(param.dtype, torch.float32))
    return norm
