"""The one link between this rank and its emulated peers: what a collective costs, and whose turn it is."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

RING_STEP_MS = 0.02 / 7

# On n ranks, the bytes on the link for each byte of the whole buffer, as in nccl-tests.
FACTORS = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "all_gather": lambda n: (n - 1) / n,
    "reduce_scatter": lambda n: (n - 1) / n,
    "reduce": lambda n: 1.0,
    "broadcast": lambda n: 1.0,
}


def latency_ms(ranks: int) -> float:
    """One trip round a ring: 0.02 ms on 8 ranks, 0.18 on 64 and 1.46 on 512. NCCL's trees can be quicker."""
    return (ranks - 1) * RING_STEP_MS


@dataclass(frozen=True)
class Link:
    gigabytes_per_second: float  # bus bandwidth
    late_ms: float = 0  # added to the first reductions of each backward
    late_reductions: int = 1

    def milliseconds(self, link_bytes: float, latency: float) -> float:
        if math.isinf(self.gigabytes_per_second):
            return 0
        return latency + link_bytes / self.gigabytes_per_second / 1e6


FREE = Link(math.inf)


class Network:
    """Carries one collective at a time, in the order of their launch, whatever their streams and groups."""

    def __init__(self) -> None:
        self.link = FREE
        self.owed = 0  # reductions still to be late
        self.sent = 0.0  # bytes
        self.collectives = 0
        self.labels: list[dict[str, Any]] | None = None  # in a trace: of each collective that occupies the link
        self._spin: Callable[[float], None]
        self._idle: torch.cuda.Event  # follows the last collective; a wait sees it as it is when the wait is queued
        self._last_stream: int | None = None

    def connect(self) -> None:
        """Call if there is a GPU."""
        from .spin import spin

        self._spin = spin
        self._idle = torch.cuda.Event()
        spin(0)
        self._idle.record()

    def use(self, link: Link) -> None:
        """Also starts the counts anew."""
        self.link, self.owed, self.sent, self.collectives = link, 0, 0.0, 0

    def begin_backward(self) -> None:
        self.owed = self.link.late_reductions if self.link.late_ms else 0

    def charge(self, link_bytes: float, ranks: int, late: bool = False, launch: bool = True) -> float:
        """Counts a collective and returns its milliseconds. One that joins another's ``launch`` adds only bytes."""
        if ranks == 1:
            return 0
        self.sent += link_bytes
        self.collectives += launch
        self.owed -= late
        return self.link.milliseconds(link_bytes, launch * latency_ms(ranks)) + late * self.link.late_ms

    def occupy(self, ms: float) -> None:
        """Holds the current stream until the link is idle, and then both for ``ms``."""
        if not ms:
            return
        stream = torch.cuda.current_stream(0)
        if stream.cuda_stream != self._last_stream:
            self._last_stream = stream.cuda_stream
            stream.wait_event(self._idle)
        self._spin(ms)
        self._idle.record(stream)


network = Network()
