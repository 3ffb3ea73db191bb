# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Writes the changed elements of a 16-bit tensor as a short message, and tells whether two copies of one are equal.

A message lists the new values, and then for each value one byte: its distance from the previous one. Every 255th
element is listed, changed or not, so that a distance fits. So is the last, which makes the distances add up to the
tensor's length. Tensors are taken as int16, so that only their bits count.
"""

import torch

BYTES_PER_CHANGE = 3
BYTES_TO_APPLY_A_CHANGE = BYTES_PER_CHANGE + 8 + 2  # its message, its position, and a copy of its value
BYTES_TO_ENCODE_A_CHANGE = 27  # three lists of positions, and its message

_LONGEST_DISTANCE = 255
_COLUMNS = 1021  # a prime, so that they don't line up with those of a weight
_ODD_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


def count(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Of the elements that a message lists. A plain sum would first copy the whole mask to int64."""
    mask = _listed_mask(old, new).view(torch.uint8)
    in_rows = len(mask) - len(mask) % _LONGEST_DISTANCE
    return mask[:in_rows].view(-1, _LONGEST_DISTANCE).sum(1, dtype=torch.uint8).sum() + mask[in_rows:].sum()


def _listed_mask(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    mask = old != new
    mask[_LONGEST_DISTANCE - 1 :: _LONGEST_DISTANCE] = True
    mask[-1:] = True
    return mask


def encode(old: torch.Tensor, new: torch.Tensor, entries: int) -> torch.Tensor:
    """The message has room for ``entries`` changes. Spare entries repeat the last element, at a distance of 0."""
    found = _listed_mask(old, new).nonzero().view(-1)
    positions = torch.cat([found.new_full((1,), -1), found, found[-1:].expand(entries - len(found))])
    return torch.cat([new[positions[1:]].view(torch.uint8), positions.diff().to(torch.uint8)])


def apply(messages: torch.Tensor, table: torch.Tensor, columns: slice) -> None:
    """Each row of ``messages`` has the changes to those ``columns`` of the same row of ``table``."""
    entries = messages.shape[1] // BYTES_PER_CHANGE
    values, distances = messages[:, : 2 * entries].view(torch.int16), messages[:, 2 * entries :].long()
    distances[0, 0] += columns.start - 1
    distances[1:, 0] += table.shape[1] - (columns.stop - columns.start)  # from where the previous row's message ends
    distances.view(-1).cumsum_(0)
    table.view(-1)[distances] = values


def checksum(elements: torch.Tensor) -> int:
    """A number from 0 to 2**62, for which ``elements`` is read twice and not copied.

    It adds up the rows and the columns of a table of 64-bit words, and hashes each sum with its position. To go
    unnoticed, differences would have to cancel exactly in every row and every column that has one.
    """
    rows = len(elements) // (4 * _COLUMNS)
    table = elements[: 4 * rows * _COLUMNS].view(torch.int64).view(rows, _COLUMNS)
    sums = torch.cat([table.sum(0), table.sum(1), elements[4 * table.numel() :].long()])
    for multiplier in _ODD_MULTIPLIERS:
        sums = (sums + torch.arange(len(sums), device=sums.device)) * multiplier
        sums ^= sums >> 31
    return int(sums.sum()) % 2**62
