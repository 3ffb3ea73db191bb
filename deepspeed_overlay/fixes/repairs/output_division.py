# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes ``loss.backward()`` divide each gradient by the accumulation once, however many engine outputs it passes.

DeepSpeed divides in a hook on each output of an engine. A gradient passes two such hooks if a model returns the logits
from which it has computed its loss, or if one engine feeds another. So when a hook has divided, we walk the graph of
that forward, and undo the division on each edge beyond which another hook will divide. Such an edge leads to another
output of the same forward, or to an input that descends from an engine's output.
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
def note_forward_start(engine: Any) -> None:
    engine._first_node_number = torch_private.next_node_number()


@torch.compiler.disable
def dividing_once(manager: Any, tensor: Any, hook: Hook, on_repair: Callable[[], None] = lambda: None) -> Hook:
    """Wraps DeepSpeed's ``hook`` for the output ``tensor``. ``manager`` owns the hooks of one forward."""
    own = _Output(torch_private.node_number(tensor.grad_fn))
    is_repeat = tensor.grad_fn.metadata.setdefault((_OUTPUT, tensor.output_nr), own) is not own
    if not is_repeat:
        _outputs.add(own)
    engine = getattr(manager.preprocess_per_tensor_fn, "__self__", None)
    first_node_number = getattr(engine, "_first_node_number", 0)

    @torch_private.never_compiled
    def divide_once(gradient: torch.Tensor) -> torch.Tensor:
        divided, divide = hook(gradient), manager.preprocess_per_tensor_fn
        factor = divide and divide(1.0)  # it is 1 where the engine has divided the loss itself
        if factor in (None, 1):
            return divided
        if is_repeat:
            on_repair()
            return gradient
        start = torch_private.running_node()  # compiled autograd has none
        for node, edges in () if start is None else edges_to_outputs(start, first_node_number):
            _undo_division(node, edges, factor)
            on_repair()
        return divided

    return divide_once


def is_output(node: Any, output_number: int) -> bool:
    return node is not None and (_OUTPUT, output_number) in node.metadata


def edges_to_outputs(start: Any, first_node_number: int = 0) -> Iterator[tuple[Any, list[int]]]:
    """Walks from ``start`` toward the inputs, among the nodes that were made from ``first_node_number`` on.

    Yields each node that has edges to an output, or to an earlier node that descends from one, with their indices.
    """
    oldest_output = min((output.node_number for output in list(_outputs)), default=0)
    seen, todo = {start}, [start]
    while todo:
        node, edges = todo.pop(), []
        for index, (following, output_number) in enumerate(node.next_functions):
            if following is None or (number := torch_private.node_number(following)) < oldest_output:
                continue  # a node can't descend from an output that was made after it
            is_input = number < first_node_number
            if is_output(following, output_number) or (is_input and any(edges_to_outputs(following))):
                edges.append(index)
            elif not is_input and following not in seen:
                seen.add(following)
                todo.append(following)
        if edges:
            yield node, edges


def _undo_division(node: Any, edges: list[int], factor: float) -> None:
    if (division := node.metadata.get(_DIVISION)) is None:
        node.metadata[_DIVISION] = division = _Division(factor, 0)
        node.register_hook(functools.partial(_rescale, division, edges))
    division.factor, division.backward_id = factor, torch_private.backward_id()


def _rescale(division: _Division, edges: list[int], gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...] | None:
    if division.backward_id != torch_private.backward_id():
        return None
    return tuple(
        gradient / division.factor if index in edges and gradient is not None else gradient
        for index, gradient in enumerate(gradients)
    )
