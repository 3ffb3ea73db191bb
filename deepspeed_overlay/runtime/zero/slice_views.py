# SPDX-License-Identifier: Apache-2.0
"""Recognises slices of one buffer."""

import itertools

import torch


def storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def join_adjacent(slices: list[torch.Tensor]) -> list[torch.Tensor]:
    """One view in place of ``slices`` if they lie end to end, so that nothing is flattened or copied back."""
    adjacent = all(
        storage_address(after) == storage_address(before)
        and after.storage_offset() == before.storage_offset() + before.numel()
        for before, after in itertools.pairwise(slices)
    )
    if not adjacent or not all(piece.is_contiguous() for piece in slices):
        return slices
    return [slices[0].as_strided([sum(piece.numel() for piece in slices)], [1])]
