"""The one link between this rank and its emulated peers: what has crossed it, and whose turn it is."""

from collections.abc import Callable
from typing import Any

import torch

from .links import FREE, Group, Link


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

    def charge(
        self, link_bytes: float, group: Group, is_all_reduce: bool = False, late: bool = False, launch: bool = True
    ) -> float:
        """Counts a collective and returns its milliseconds. One that joins another's ``launch`` adds only bytes."""
        if group.ranks == 1:
            return 0
        self.sent += link_bytes
        self.collectives += launch
        self.owed -= late
        paid = 0 if launch else self.link.milliseconds(0, group, is_all_reduce)
        return self.link.milliseconds(link_bytes, group, is_all_reduce) - paid + late * self.link.late_ms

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
