"""DeepSpeed 0.19: flags that later became methods, and globals that keep a model."""

import functools
import inspect
import weakref
from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stage2
from deepspeed.utils import debug
from deepspeed.utils.timer import ThroughputTimer
from torch.utils.weak import WeakIdKeyDictionary

from ...fixes.common import upstream_state
from ...fixes.common.streams import Event
from ...seams import ANY, FREE, OFFLOAD, RELEASE, RING, Stock, mangled

# All stages

_EITHER = RING | RELEASE
ANY.up_to("0.19.4").replace(upstream_state, "at_boundary", lambda own: own.is_gradient_accumulation_boundary)
_EITHER.up_to("0.19.4").replace(
    upstream_state, "mark_boundary", lambda own, is_last: setattr(own, "is_gradient_accumulation_boundary", is_last)
)
_EITHER.up_to("0.19.5").replace(upstream_state, "HOOKS_PER_BACKWARD", 0)


class _NamesOfWeights:
    """The engine's own table. ``Module.to`` refuses a quantized weight to which there is a weak reference."""

    def __init__(self, engine: Any) -> None:
        self._engine = weakref.ref(engine)

    def __contains__(self, param: Any) -> bool:
        return param in getattr(self._engine(), "param_names", ())

    def __getitem__(self, param: Any) -> Any:
        return getattr(self._engine(), "param_names", {})[param]


@FREE.up_to("0.19.6").around(DeepSpeedEngine, "__init__")
def with_weak_names(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    debug.module_names = WeakIdKeyDictionary(debug.module_names)  # these globals hold the newest model
    debug.param_names = _NamesOfWeights(self)


@FREE.up_to("0.19.9").around(DeepSpeedEngine, "destroy")
def leaving_no_hook(stock: Stock, self: Any) -> None:
    if vars(self).get("_owned_by_its_model"):
        self._destroyed = True
        for name in ("module_forward_pre_hook", "module_forward_post_hook"):
            if handle := vars(self).get(name):
                handle.remove()
    stock(self)


# ZeRO-1/2


def _stop_synchronizing(self: Any, _: bool) -> None:
    self.config = self.config.model_copy(update={"synchronized": False})  # the step waits for the device anyway


RING.up_to("0.19.1").move(Stage2, "_get_preflattened_grad_partition", None)
RING.up_to("0.19.3").move(Stage2, "finalize_gradient_accumulation_boundary", None)
RING.up_to("0.19.5").supply(Stage2, "gradient_average", True)
RING.up_to("0.19.7").supply(Stage2, "_gradient_reduction_buffer_dtype", lambda self: self.dtype)
ANY.supply(Stage2, "_use_compact_grad_partition_buffer", lambda self, group: False)
RING.up_to("0.19.7").supply(Stage2, "_wait_for_offload_copies", lambda self: None)
RING.up_to("0.19.9").supply(ThroughputTimer, "sync_current_stream", property(fset=_stop_synchronizing))


@RING.up_to("0.19.7").around(Stage2, "copy_grads_in_partition")
def with_no_group(stock: Stock, self: Any, param: Any, group_idx: int | None = None) -> None:
    stock(self, param)


# ZeRO-3


def _order_gathers_after(self: Any, events: list[Event]) -> None:
    for event in events:
        getattr(self, mangled(Coordinator, "__allgather_stream")).wait_event(event)


RELEASE.up_to("0.19.1").supply(Stage3, "_grad_accumulation_dtype", lambda self, param: self.dtype)
RELEASE.up_to("0.19.9").supply(Stage3, "_grad_accumulation_dtype", lambda self, _: self.gradient_accumulation_dtype)
RELEASE.up_to("0.19.9").supply(Coordinator, "wait_for_external_allgather_dependencies", _order_gathers_after)
RELEASE.up_to("0.19.2").supply(Coordinator, "release_backward_leftovers", lambda self: None)


@RELEASE.up_to("0.19.2").around(Stage3, "backward_epilogue")
def releasing_leftovers(stock: Stock, self: Any) -> None:
    stock(self)
    self._get_param_coordinator().release_backward_leftovers()


@RELEASE.up_to("0.19.3").around(GatheredParameters, "__enter__")
def enter(stock: Stock, self: Any) -> None:
    stock(self)
    _count_context(self, 1)


@RELEASE.up_to("0.19.3").around(GatheredParameters, "__exit__")
def leave(stock: Stock, self: Any, *error: Any) -> None:
    _count_context(self, -1)
    stock(self, *error)


def _count_context(context: Any, change: int) -> None:
    for param in context.params if context.enabled else ():
        setattr(param, upstream_state.CONTEXT_DEPTH, getattr(param, upstream_state.CONTEXT_DEPTH, 0) + change)


# These releases keep no record of which sums have begun, so every batch goes to partition_grads.
RELEASE.up_to("0.19.9").replace(upstream_state, "ids_with_gradients", lambda optimizer: None)


def _cached_per_coordinator(in_nvtx_range: Stock) -> object:
    """One cache for the whole class keeps every coordinator that has used it."""
    function = inspect.getclosurevars(in_nvtx_range).nonlocals["func"].__wrapped__
    own_cache = functools.cached_property(lambda self: functools.cache(function.__get__(self)))
    own_cache.__set_name__(Coordinator, mangled(Coordinator, "__params_to_release"))
    return own_cache


FREE.up_to("0.19.9").derive(Coordinator, "__params_to_release", _cached_per_coordinator)


# The offloaded update

OFFLOAD.up_to("0.19.4").move(Stage3, "_offload_grad_partition_at_boundary", "partition_grads")
OFFLOAD.up_to("0.19.9").move(Stage3, "_can_copy_back_from_cpu_adam", None)
# These releases keep a buffer for each weight, which the repair offloaded_sums takes from the gradient where it can.
OFFLOAD.up_to("0.19.9").replace(upstream_state, "keep_host_sums_in", lambda optimizer, buffers: None)
OFFLOAD.up_to("0.19.9").replace(upstream_state, "is_in_the_accumulator", lambda optimizer, param_id: False)
OFFLOAD.up_to("0.19.9").replace(upstream_state, "ids_with_host_sums", lambda optimizer: None)
