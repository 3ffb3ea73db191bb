# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes ``loss.backward()`` divide each gradient by the accumulation once, however many engine outputs it passes.

DeepSpeed divides in a hook on each output of an engine. A gradient passes two such hooks if one engine feeds another,
or if a model returns the logits from which it has computed its loss. So when a hook has divided, the autograd edges
that lead from its output straight to another output multiply again.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..common import torch_private

Hook = Callable[[torch.Tensor], torch.Tensor]
_OUTPUT, _DIVISION = "deepspeed_output", "deepspeed_division"  # keys in the metadata of autograd's nodes


@dataclass(eq=False)
class _Output:
    """A tensor that an engine has returned. It lives as long as the tensor's autograd node."""

    node_number: int


@dataclass
class _Division:
    """The factor by which a hook has scaled the gradients that reach a node, in one backward."""

    factor: float
    backward_id: int


_outputs: weakref.WeakSet[_Output] = weakref.WeakSet()


@torch.compiler.disable
def dividing_once(manager: Any, tensor: Any, hook: Hook, on_repair: Callable[[], None] = lambda: None) -> Hook:
    """Wraps DeepSpeed's ``hook`` for the output ``tensor``. ``manager`` holds the engine's function that divides."""
    own = _Output(torch_private.node_number(tensor.grad_fn))
    is_repeat = tensor.grad_fn.metadata.setdefault((_OUTPUT, tensor.output_nr), own) is not own
    if not is_repeat:
        _outputs.add(own)

    def divide_once(gradient: torch.Tensor) -> torch.Tensor:
        divided = hook(gradient)
        factor = manager.preprocess_per_tensor_fn and manager.preprocess_per_tensor_fn(1.0)
        if factor in (None, 1):
            return divided
        if is_repeat:
            on_repair()
            return gradient
        for node, edges in edges_to_outputs(torch_private.running_node()):
            _undo_division(node, edges, factor)
            on_repair()
        return divided

    return divide_once


def is_output(node: Any, output_number: int) -> bool:
    return node is not None and (_OUTPUT, output_number) in node.metadata


def edges_to_outputs(start: Any) -> Iterator[tuple[Any, list[int]]]:
    """The nodes from ``start`` on that hand gradients to an engine's output, each with the indices of those edges."""
    oldest = min((output.node_number for output in list(_outputs)), default=0)
    seen, todo = {start}, [start]
    while todo:
        node, edges = todo.pop(), []
        for index, (following, output_number) in enumerate(node.next_functions):
            if following is None or torch_private.node_number(following) < oldest:  # it leads to older nodes only
                continue
            if is_output(following, output_number):
                edges.append(index)
            elif following not in seen:
                seen.add(following)
                todo.append(following)
        if edges:
            yield node, edges


def _undo_division(node: Any, edges: list[int], factor: float) -> None:
    if (division := node.metadata.get(_DIVISION)) is None:
        node.metadata[_DIVISION] = division = _Division(factor, 0)
        node.register_hook(functools.partial(_multiply, division, edges))
    division.factor, division.backward_id = factor, torch_private.backward_id()


def _multiply(division: _Division, edges: list[int], gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...] | None:
    if division.backward_id != torch_private.backward_id():
        return None
    return tuple(
        gradient / division.factor if index in edges and gradient is not None else gradient
        for index, gradient in enumerate(gradients)
    )
