# SPDX-License-Identifier: Apache-2.0
"""Gathers and releases ZeRO-3 weights for the modules that ask, and prefetches by the plan.

Note [Prefetch is private]
    A prefetched weight stays ``NOT_AVAILABLE`` until its module claims it. Other code that wants it meanwhile, such
    as ``GatheredParameters``, gathers its own copy and never meets a weight in flight. Partitioning that copy may
    change the shard, so it discards ours.

Note [Recomputed weights]
    A weight that checkpointing has recomputed with is about to run backward, so it stays, plan or no plan. A frozen
    one must: checkpointing saves the parameter itself and checks its shape. It may have no backward of its own to
    release it, so whatever is left goes when the next segment is recomputed.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from . import upstream_state
from .gather_plan import Limits
from .gather_trace import GatherTrace
from .profiler_labels import labelled
from .stream_events import Stream, current_stream
from .weight_gather import WeightGatherer, gathered_bytes


class GatherSchedule:
    """Each parameter that it has gathered carries the ``GatheredWeight`` as ``ds_gathered``."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.before_outlier: Callable[[], None] = lambda: None
        self._gatherer = WeightGatherer(limits.batch_bytes, limits.launch_bytes)
        self.coalesces = self._gatherer.coalesces
        self._trace = GatherTrace(limits)
        self._prefetched: dict[int, Any] = {}
        self._kept: dict[int, Any] = {}
        self._recomputed_numel = 0
        self._recomputing = False

    def begin_pass(self) -> None:
        self.release_idle()
        self._trace.begin_pass()

    def acquire(self, params: Sequence[Any], user: int, recompute: bool = False) -> None:
        """Make ``params`` readable on the current stream until ``user`` releases them."""
        was_on_plan = self._trace.on_plan
        upcoming = self._trace.advance(params, recompute)
        for param in params:
            param.ds_active_sub_modules.add(user)
            self._kept.pop(param.ds_id, None)
        if was_on_plan and not self._trace.on_plan:
            self._discard_prefetched()
            if not self._recomputing:
                self._drop_kept()
        if recompute and not self._recomputing:  # Note [Recomputed weights]
            self._recomputed_numel = 0
            self._drop_kept(unless=self._trace.keeps)
        self._recomputing = recompute
        stream = current_stream()
        self._start(params, stream)
        self._start(upcoming, stream)
        for param in params:
            self._claim(param, stream)

    def release(self, params: Iterable[Any], user: int, recompute: bool = False) -> None:
        for param in params:
            param.ds_active_sub_modules.discard(user)
            if param.ds_persist:
                continue
            if self._trace.keeps(param) or (recompute and self._keeps_recomputed(param)):
                self._kept[param.ds_id] = param
            else:
                _drop(param)

    def release_idle(self) -> None:
        """Hand back every weight that no module is using."""
        self._discard_prefetched()
        self._drop_kept()
        self._recomputing = False

    def _keeps_recomputed(self, param: Any) -> bool:
        self._recomputed_numel += param.ds_numel
        allowed = min(self.limits.max_reuse_numel, self.limits.max_live_numel)
        return not param.requires_grad or (not self._trace.on_plan and self._recomputed_numel < allowed)

    def _drop_kept(self, unless: Callable[[Any], bool] = lambda _: False) -> None:
        for param in [param for param in self._kept.values() if not unless(param)]:
            _drop(self._kept.pop(param.ds_id))

    def _discard_prefetched(self) -> None:
        for param in self._prefetched.values():
            if param.ds_gathered is not None and param.ds_gathered.unclaimed is not None:
                param.ds_gathered.disown(param)
        self._prefetched.clear()

    def _start(self, params: Sequence[Any], stream: Stream) -> None:
        missing = [
            param
            for param in params
            if param.ds_status is ZeroParamStatus.NOT_AVAILABLE and getattr(param, "ds_gathered", None) is None
        ]
        if missing:
            for param, gathered in self._gatherer.start(missing, stream):
                param.ds_gathered = gathered
                self._prefetched[param.ds_id] = param

    def _claim(self, param: Any, stream: Stream) -> None:
        if param.ds_status is ZeroParamStatus.INFLIGHT:
            raise RuntimeError(f"a module needs {param.ds_summary()}, whose all-gather nobody has waited for")
        gathered = getattr(param, "ds_gathered", None)
        if gathered is not None:
            gathered.wait(stream)
            if param.ds_status is ZeroParamStatus.NOT_AVAILABLE:
                param.data, gathered.unclaimed = gathered.unclaimed, None
                param.ds_status = ZeroParamStatus.AVAILABLE
                self._prefetched.pop(param.ds_id, None)
                if gathered_bytes(param) > self.limits.outlier_bytes:
                    self.before_outlier()


@labelled("release_weight")
def _drop(param: Any) -> None:
    """Release a gathered weight, unless a module is using it or the user, who may have edited it, holds it."""
    if param.ds_status is not ZeroParamStatus.AVAILABLE or param.ds_active_sub_modules or param.is_external_param:
        return
    if upstream_state.held_by_user(param):
        return
    gathered = getattr(param, "ds_gathered", None)
    needs_secondary = param.ds_zero_param_process_group is not None and param.ds_secondary_tensor is None
    if gathered is None or gathered.unclaimed is not None or needs_secondary:
        param.partition()  # DeepSpeed gathered it, or must cut hpZ's secondary shard from it
    else:
        param.ds_gathered = None
        param.ds_status = ZeroParamStatus.NOT_AVAILABLE
        param.data = _no_data(param.dtype, param.device)


@functools.cache
def _no_data(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)
