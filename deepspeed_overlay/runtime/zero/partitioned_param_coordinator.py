"""Seams in DeepSpeed's ``partitioned_param_coordinator.py``. The logic is in ``gather_schedule``."""

from typing import Any

from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator

from ...seams import Stock, around, unset_by_default

unset_by_default(Coordinator, "gather_schedule")


@around(Coordinator, "_fetch_sub_module_impl")
def _fetch_sub_module_impl(stock: Stock, self: Any, current_submodule: Any, forward: bool, is_leaf: bool) -> None:
    if self.gather_schedule is None:
        stock(self, current_submodule, forward, is_leaf)
    else:
        self.gather_schedule.fetch(
            current_submodule,
            forward,
            self._PartitionedParameterCoordinator__step_id,
            self._PartitionedParameterCoordinator__submodule_order if self.is_complete_trace() else None,
            self._PartitionedParameterCoordinator__active_backward_submodules,
        )
        self._PartitionedParameterCoordinator__step_id += 1


@around(Coordinator, "release_sub_module")
def release_sub_module(stock: Stock, self: Any, submodule: Any, forward: bool = False) -> None:
    if self.gather_schedule is not None:
        # Upstream keeps this method on the instance, behind a cache that our answers must not go through.
        self._PartitionedParameterCoordinator__params_to_release = self.gather_schedule.releasable
    stock(self, submodule, forward)


@around(Coordinator, "__release_param")
def _release_param(stock: Stock, self: Any, param: Any, free_data: bool = True) -> None:
    if self.gather_schedule is None or not self.gather_schedule.release(param):
        stock(self, param, free_data)


@around(Coordinator, "_clean_inflight_param_registry")
@around(Coordinator, "release_and_reset_all")
def _discarding_prefetched(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    if self.gather_schedule is not None:
        self.gather_schedule.discard_prefetched()
    stock(self, *args, **kwargs)
