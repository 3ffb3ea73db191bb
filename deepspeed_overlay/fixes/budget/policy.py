# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Shares spare memory among its uses, by the time that each saves for a byte."""

from collections.abc import Mapping
from typing import NamedTuple

SPARED_SHARE_OF_UPDATE = 0.75  # by its state being on the device: 2 of 14 bytes still cross, and the kernels still run


class Use(NamedTuple):
    """Something to keep in memory. Any part of it saves that part of the time."""

    nbytes: int
    saved: float  # as a share of a step


def share_out(room: int, uses: Mapping[str, Use]) -> dict[str, int]:
    """The bytes for each use. Of uses that save alike, the earlier comes first."""
    shares = {}
    for name in sorted(uses, key=lambda name: -uses[name].saved / max(1, uses[name].nbytes)):
        shares[name] = max(0, min(room, uses[name].nbytes))
        room -= shares[name]
    return shares
