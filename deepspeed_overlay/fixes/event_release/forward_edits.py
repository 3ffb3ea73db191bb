# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds the ZeRO-3 weights that a module changes during its forward, as pruning masks do.

The change is made to a gathered copy. Backward sees it only if that copy stays, or through a saved view, which must
then stay as it is. An edit through ``.data`` leaves no trace but the numbers. So norms are compared around each
weight's first call, and around later calls where the module has code of its own and stock would keep the edit.
"""

from collections.abc import Iterable
from typing import Any

import torch
from deepspeed.utils import logger

from ..common.torch_private import count_hooks_before, version_of
from .schedule import GatherSchedule

Before = tuple[Any, int, torch.Tensor | None]  # a weight, its version, and its norm if that is to be compared


class ForwardEdits:
    def __init__(self, schedule: GatherSchedule) -> None:
        self.edited: set[int] = set()
        self._schedule = schedule
        self._called: set[int] = set()
        self._unread: list[tuple[Any, torch.Tensor]] = []  # verdicts on the device, which would hold up forward

    def before(self, module: Any, params: Iterable[Any]) -> list[Before]:
        befores: list[Before] = []
        for param in params:
            if not param.ds_persist and param.ds_id not in self.edited:
                doubtful = param.ds_id not in self._called or (
                    not _runs_only_torch(module)
                    and (self._schedule.copies.releases_early(param) or self._schedule.copies.parks(param))
                )
                has_norm = doubtful and param.is_floating_point() and param.element_size() > 1
                befores.append((param, version_of(param), _norm(param) if has_norm else None))
        return befores

    def versions(self, params: Iterable[Any]) -> list[Before]:
        """For a group's call. Its members see to their own norms."""
        return [(p, version_of(p), None) for p in params if not p.ds_persist and p.ds_id not in self.edited]

    def after(self, befores: list[Before]) -> None:
        for param, version, norm in befores:
            if param.ds_id in self.edited:
                continue
            if version_of(param) != version:
                self._found(param, in_time=True)
            elif norm is not None:
                differs = (_norm(param) != norm) & norm.isfinite()
                if param.ds_id in self._called:
                    self._unread.append((param, differs))
                elif differs.item():
                    self._found(param, in_time=True)
                self._called.add(param.ds_id)

    def end_pass(self) -> None:
        if self._unread:
            (params, verdicts), self._unread = zip(*self._unread, strict=True), []
            for param, differs in zip(params, torch.stack(verdicts).tolist(), strict=True):
                if differs and param.ds_id not in self.edited:
                    self._found(param, in_time=False)

    def _found(self, param: Any, in_time: bool) -> None:
        self.edited.add(param.ds_id)
        early = self._schedule.copies.releases_early(param)
        at_once = in_time and (early or self._schedule.copies.parks(param))
        kept = self._schedule.keep_as_stock(param, at_once) or (in_time and not early)
        logger.warning(
            f"The weight {self._schedule.name_of(param)} was changed during forward. ZeRO-3 drops such a change when "
            f"it releases the weight{'' if kept else ', which in this pass was sooner than on stock DeepSpeed'}. To "
            "keep it, make it between steps, in `with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):`."
        )


def _runs_only_torch(module: Any) -> bool:
    if module._modules or count_hooks_before(module) > 1 or "forward" in vars(module):
        return False
    return type(module).__module__.startswith("torch.nn.modules.")


def _norm(param: Any) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(param.data, dtype=torch.promote_types(param.dtype, torch.float32))
    return norm
