# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Every use that the fixes make of torch's private names, each with the reason why no public one will do."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as every_module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import _StopRecomputationError

from .c10d import distributed_c10d, group_or_world, has_real_peers

# Autograd tells nobody whether, or which, backward is running. Outside one this is -1.
backward_id = torch._C._current_graph_task_id
# Nor whether it gives every leaf its gradient, which torch.autograd.grad() doesn't.
backward_accumulates = torch.autograd._is_checkpoint_valid
# Nor does it offer a callback for the end of the one that is running.
after_this_backward = torch.autograd.Variable._execution_engine.queue_callback
# Nor does it tell a tensor's hook which node is about to run.
running_node = torch._C._current_autograd_node
# Nodes are numbered as they are made, which alone says where a module's part of the graph begins.
next_node_number = torch.autograd._get_sequence_nr
node_number = operator.methodcaller("_sequence_nr")
# The short paths around Function.apply are wrong under torch.func and autocast. The public test is for one device.
functorch_is_active = torch._C._are_functorch_transforms_active
autocast_is_on = torch._C._is_any_autocast_enabled
# record_function takes microseconds even when no profiler runs.
is_profiling = torch.autograd._profiler_enabled
# The count of writes to a tensor, which torch lets us raise but not read.
version_of = operator.attrgetter("_version")
# DeepSpeed replaces the public name of torch's linear function.
linear: Callable[..., torch.Tensor] = torch._C._nn.linear
# One kernel for a list of tensors.
add_each, copy_each, norm_of_each = torch._foreach_add_, torch._foreach_copy_, torch._foreach_norm
# How a subclass gets to run an operation that it has intercepted, and finds its operands.
without_subclasses = torch._C.DisableTorchFunctionSubclass
leaves_of: Callable[[Any], list[Any]] = tree_leaves
# The documented way to see each kernel's call, which has no public name.
DispatchMode = TorchDispatchMode
count_dispatch_modes = torch._C._len_torch_dispatch_stack
# How checkpointing ends a recomputation that has saved all that backward needs.
StopRecomputing = _StopRecomputationError
OutOfMemoryError = torch.cuda.OutOfMemoryError  # its only name in torch 2.4 #ignore-cuda


def in_backward() -> bool:
    return backward_id() != -1


# Before torch 2.8 nothing tells, so there may be some, of no known kind.
_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: (None, None))
_HOOKS_OF_CHECKPOINTING = ("_checkpoint_hook.", "_recomputation_hook.")


def may_have_saving_hooks() -> bool:
    """Such as checkpointing's, which get each tensor that autograd saves."""
    return _saving_hooks(False) is not None


def only_saves_tensors() -> bool:
    """Whether torch's checkpointing recomputes just to save tensors again. Nothing public tells its kinds apart."""
    hooks = _saving_hooks(False)
    return hooks is not None and getattr(hooks[0], "__qualname__", "").startswith("_recomputation_hook.")


def is_checkpointing() -> bool:
    """Whether torch's non-reentrant checkpointing gets the tensors that autograd saves, in either of its runs."""
    hooks = _saving_hooks(False)
    return hooks is not None and getattr(hooks[0], "__qualname__", "").startswith(_HOOKS_OF_CHECKPOINTING)


def saving_hooks() -> Any:
    """The innermost ones, where ``is_checkpointing``. Hooks that are set inside them can call them in no other way."""
    return _saving_hooks(False)


def current_stream_key() -> object:
    """Identifies the current CUDA stream, many times quicker than the call that returns it."""
    return torch._C._cuda_getCurrentStream(torch._C._cuda_getDevice())


def default_store() -> Any:
    """A script that let torch make the store has no reference to it."""
    return distributed_c10d._get_default_store()


@torch.compiler.disable
def collectives_by_group() -> dict[str, int]:
    """How many collectives this rank has begun in each process group that has the default group's backend.

    The keys are the groups' names, which are the same on every rank. Nothing public sees another library's calls.
    """
    groups: dict[Any, Any] = dict(distributed_c10d._world.pg_map) if has_real_peers() else {}
    return {
        group.group_name: group._get_sequence_number_for_group()
        for group, (backend, _) in groups.items()
        if backend in groups[group_or_world()][0]  # which may name one for each device
    }


def count_collectives() -> int:
    return sum(collectives_by_group().values())


def count_views(tensor: torch.Tensor) -> int:
    """The other tensors that live in its storage. A base doesn't know its views."""
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 2  # it, and ``storage``


_SPARE_KEY = "DeferredInit"
_READ_NO_DATA = """
    _has_compatible_shallow_copy_type detach expand expand_as new_empty new_full new_ones new_zeros view view_as
"""


def unreadable_tensor(dtype: torch.dtype, device: torch.device, message: str) -> torch.Tensor:
    """A tensor for which any kernel raises ``message``, also once it is another tensor's ``data``.

    A build of torch with CUDA can mark a storage so. On other builds the tensor gets a dispatch key that torch
    reserves for libraries and has no kernels for.
    """
    tensor = torch.empty(1, dtype=dtype, device=device)
    if forbid := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        forbid(tensor.untyped_storage()._cdata, message)
        return tensor
    keys, _ = _keys_that_raise(message)
    with torch._C._DisableTorchDispatch():
        tensor.data = _NoData._make_wrapper_subclass(
            _NoData, (0,), dtype=dtype, device=device, _extra_dispatch_keys=keys
        )
    return tensor


class _NoData(torch.Tensor):
    """A tensor without memory, which is the only kind that can be made with a dispatch key of our choice."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any) -> Any:
        return NotImplemented


@functools.cache
def _keys_that_raise(message: str) -> tuple[Any, object]:
    """Also returns the libraries, since their kernels stay registered only while they live."""

    def refuse(*_: Any, **__: Any) -> None:
        raise RuntimeError(message)

    key: Any = torch._C._parse_dispatch_key(_SPARE_KEY)
    every_operator, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    if not torch._C._dispatch_has_backend_fallback(key):
        every_operator.fallback(refuse, _SPARE_KEY)
        for name in _READ_NO_DATA.split():
            aten.impl(name, torch.library.fallthrough_kernel, _SPARE_KEY)
    return torch._C.DispatchKeySet(key), (every_operator, aten)


def count_step_wrappers(optimizer: Any) -> int:
    """The hooks on its ``step``, and any function that has replaced it but a scheduler's, which only counts."""
    tables = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    own = vars(optimizer).get("step")
    is_replaced = own is not None and getattr(own, "__globals__", None) is not vars(torch.optim.lr_scheduler)
    return sum(map(len, (*tables, _global_optimizer_pre_hooks, _global_optimizer_post_hooks))) + is_replaced


def has_views(tensor: torch.Tensor) -> bool:
    return count_views(tensor) > 0


def node_class_of(function: Any) -> Any:
    """To recognise the nodes of an autograd function without comparing names."""
    return function._backward_cls


@functools.lru_cache(maxsize=1024)
def saved_tensor_names(node_class: type) -> list[str]:
    """Hooks for all saved tensors would displace checkpointing's. These attributes take a hook for one."""
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


# Nothing public tells what one of those attributes holds, short of unpacking it.
SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


def compiler_in_use() -> bool:
    """The public test says only whether it is tracing at this moment. In a compiled region this very frame counts."""
    return bool(getattr(torch._dynamo.convert_frame, "FRAME_COUNTER", True))


def is_inside_the_compiler() -> bool:
    """Whether the compiler's own code is running, as when it inspects inputs. The public test is for traced code."""
    return torch._guards.CompileContext.try_get() is not None


def keep_from_compiler(function: Callable[..., Any]) -> None:
    """``torch.compiler.disable`` would cost a wrapper in each call."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


keep_from_compiler(may_have_saving_hooks)
keep_from_compiler(only_saves_tensors)
keep_from_compiler(is_checkpointing)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As ``torch.compiler.disable``, which takes microseconds even in a process that has compiled nothing."""
    disabled = torch.compiler.disable(function)

    def call(*args: Any) -> Any:
        return (disabled if is_dynamo_compiling() or compiler_in_use() else function)(*args)

    keep_from_compiler(call)
    return call


def nodes_behind(tensors: Iterable[torch.Tensor], first_node: int = 0) -> Iterator[Any]:
    """Each node of the autograd graph that has computed ``tensors``, back to the one numbered ``first_node``."""
    todo: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while todo:
        node = todo.pop()
        if node is None or node in seen or node_number(node) < first_node:
            continue
        seen.add(node)
        todo.extend(child for child, _ in node.next_functions)
        yield node


# torch has no way to list hooks.


def backward_hook_tables(modules: Iterable[Any], leaves: Collection[Any]) -> Iterator[Any]:
    """Each maps the ids of handles to hooks, or is None. Listing them makes and removes some hooks."""
    return itertools.chain(
        (every_module._global_backward_hooks, every_module._global_backward_pre_hooks),
        *((module._backward_hooks, module._backward_pre_hooks) for module in modules),
        *((leaf._backward_hooks, leaf._post_accumulate_grad_hooks) for leaf in leaves),
        itertools.chain.from_iterable(map(_accumulate_grad_hook_tables, leaves)),
    )


def _accumulate_grad_hook_tables(param: Any) -> Iterator[Any]:
    """A node's hooks share one table, which only the handle of a further hook leads to."""
    if param.requires_grad and param.layout is torch.strided and not param.is_nested:  # the node is found by a view
        with torch.enable_grad(), without_subclasses():
            node = torch.autograd.graph.get_gradient_edge(param).node
        for handle in (node.register_prehook(_do_nothing), node.register_hook(_do_nothing)):
            handle.remove()
            yield handle.hooks_dict_ref()


def _do_nothing(*_: Any) -> None:
    pass


def take_backward_hook(module: Any, handle: Any) -> Any:
    """Removes the hook of ``handle`` and returns it, or None if ``module`` doesn't have it."""
    return module._backward_hooks.pop(handle.id, None)


def has_backward_hooks(module: Any) -> bool:
    return bool(module._backward_hooks)


def count_hooks_before(module: Any) -> int:
    return len(module._forward_pre_hooks)


def count_hooks_after(module: Any) -> int:
    """Those that get the output of ``module``, or hook its node."""
    on_all = len(every_module._global_forward_hooks) + len(every_module._global_backward_hooks)
    return on_all + len(module._forward_hooks) + len(module._backward_hooks)
