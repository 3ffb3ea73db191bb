"""The one link between this rank and its emulated peers: what has crossed it, and whose turn it is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .links import FREE, Group, Link
from .spin import make_spin


class Call(NamedTuple):
    """One collective, as far as its time depends on it."""

    link_bytes: float
    group: Group
    is_all_reduce: bool = False
    launch: bool = True  # else it joins another's launch, and adds only its bytes
    is_payload: bool = True  # else it carries norms, flags or counts

    def milliseconds(self, link: Link) -> float:
        if self.group.ranks == 1:
            return 0
        paid = 0 if self.launch else link.milliseconds(0, self.group, self.is_all_reduce)
        return link.milliseconds(self.link_bytes, self.group, self.is_all_reduce) - paid


class Network:
    """Carries one collective at a time, in the order of their launch, whatever their streams and groups."""

    def __init__(self) -> None:
        self.link = FREE
        self.machine: Link | None = None  # which is there from the start, since the fixes time it
        self.calls: list[Call] | None = None  # if they are being listed
        self.owed = 0  # reductions still to be late
        self.sent = 0.0  # bytes
        self.collectives = 0
        self.labels: list[dict[str, Any]] | None = None  # in a trace: of each collective that occupies the link
        self._spin: Callable[[float, int], None]
        self._idle: torch.cuda.Event  # follows the last collective; a wait sees it as it is when the wait is queued
        self._last_stream: int | None = None

    def connect(self) -> None:
        """Call if there is a GPU."""
        self._spin = make_spin()
        self._idle = torch.cuda.Event()
        self._spin(0, 0)
        self._idle.record()

    def use(self, link: Link) -> None:
        """Also starts the counts anew."""
        self.link, self.owed, self.sent, self.collectives = link, 0, 0.0, 0

    def use_between_rows(self) -> None:
        self.use(self.machine or FREE)

    def begin_backward(self) -> None:
        self.owed = self.link.late_reductions if self.link.late_ms else 0

    def charge(self, call: Call, late: bool = False) -> float:
        """Counts a collective and returns its milliseconds."""
        if call.group.ranks == 1:
            return 0
        if self.calls is not None:
            self.calls.append(call)
        self.sent += call.link_bytes
        self.collectives += call.launch
        self.owed -= late
        return call.milliseconds(self.link) + late * self.link.late_ms

    def occupy(self, ms: float, multiprocessors: int = 0) -> None:
        """Holds the current stream until the link is idle, and then both for ``ms``."""
        if not ms:
            return
        stream = torch.cuda.current_stream(0)
        if stream.cuda_stream != self._last_stream:
            self._last_stream = stream.cuda_stream
            stream.wait_event(self._idle)
        self._spin(ms, multiprocessors)
        self._idle.record(stream)


network = Network()
