# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds the blocks of a model, such as a transformer's layers."""

from collections.abc import Iterator

import torch


def blocks_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The members of its outermost lists of modules. Those of the list with the most weights come last."""
    stacks = sorted(_outermost_lists(model), key=lambda stack: sum(param.numel() for param in stack.parameters()))
    return [block for stack in stacks for block in stack.children()]


def first_blocks_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The first member of each of those lists, such as an encoder's and a decoder's."""
    return [block for stack in _outermost_lists(model) for block in list(stack.children())[:1]]


def _outermost_lists(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
        yield module
    else:
        for child in module.children():
            yield from _outermost_lists(child)
