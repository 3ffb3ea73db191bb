"""What the ZeRO-1/2 fix would make of each of stock's reductions."""

from collections.abc import Sequence
from typing import NamedTuple

from .intervals import Array
from .passes import Pass
from .trace_reader import Trace

_CHUNK_BYTES = 128 * 2**20  # the fix's bucket


class Sending(NamedTuple):
    """The forecast for one of stock's reductions under the fix."""

    transfer: float
    piece: float  # the share of stock's bucket that must be there before any of it can leave
    # For a bucket that stock sends after backward: its share of the gradients that are still to be sent.
    share_of_the_rest: float | None


def sendings(trace: Trace, passes: Sequence[Pass], transfers: Array) -> dict[int, Sending]:
    """By row. The gradients of a bucket are taken to come evenly."""
    result = {}
    for backward in passes:
        messages = {row: trace.messages[row] for row in backward.reductions.tolist()}
        rest = sum(message.nbytes for row, message in messages.items() if row > backward.last)
        for row, (nbytes, group_size, reaches_all) in messages.items():
            ranks = group_size or trace.world_size or 1
            # On a ring an all-reduce moves 2(n - 1)/n of its bytes, and a reduction to one rank moves them once.
            scale = ranks / (2 * (ranks - 1)) if reaches_all and ranks > 1 else 1
            share = None
            if nbytes and row > backward.last:
                share, rest = nbytes / rest, rest - nbytes
            result[row] = Sending(scale * float(transfers[row]), _CHUNK_BYTES / max(nbytes, _CHUNK_BYTES), share)
    return result
