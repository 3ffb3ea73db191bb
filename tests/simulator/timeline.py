"""Streams, events and the host, as vector clocks. Nothing runs late; the clocks say what could have."""

import os
import sys
from dataclasses import dataclass

import deepspeed
import torch

_PLUMBING = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    os.path.join(os.path.dirname(deepspeed.__file__), "comm", ""),
    os.path.join(os.path.dirname(deepspeed.__file__), "utils", "nvtx.py"),
)


def caller():
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


def merged(clock, other):
    """Clocks map a stream to the number of its operations known to be done. They are never changed in place."""
    result = clock.copy()
    for stream, tick in other.items():
        if tick > result.get(stream, 0):
            result[stream] = tick
    return result


@dataclass(eq=False, slots=True)
class Operation:
    name: str
    stream: "Stream"
    tick: int
    clock: dict
    source: str

    def done_by(self, clock):
        return clock.get(self.stream, 0) >= self.tick

    def waits_for(self, other):
        """Whether this can't start until `other` has finished."""
        return other.done_by(self.clock)

    def __str__(self):
        return f"{self.name} on {self.stream} at {self.source}"


class Stream:
    def __init__(self, timeline, name):
        self.clock = {}
        self.last = None
        self._timeline = timeline
        self._name = name

    def __repr__(self):
        return self._name

    def issue(self, name):
        """Queue an operation. It follows all that the host knows to be done."""
        clock = merged(self.clock, self._timeline.host)
        clock[self] = tick = self.clock.get(self, 0) + 1
        self.clock = clock
        self.last = Operation(name, self, tick, clock, caller())
        self._timeline.operations.append(self.last)
        return self.last

    def follow(self, clock):
        self.clock = merged(self.clock, clock)

    def wait_event(self, event):
        self.follow(event.clock)

    def wait_stream(self, stream):
        self.follow(stream.clock)

    def record_event(self, event=None):
        event = event or Event(self._timeline)
        event.record(self)
        return event

    def synchronize(self):
        self._timeline.host_waits(self.clock)

    def query(self):
        return self._timeline.query(self.clock)


class Event:
    def __init__(self, timeline, enable_timing=False):
        self.clock = {}  # an event that was never recorded has passed
        self._timeline = timeline
        self._is_timed = enable_timing

    def record(self, stream=None):
        self.clock = (stream or self._timeline.current).clock

    def elapsed_time(self, end):
        """Each operation that only `end` comes after takes a millisecond."""
        assert self._is_timed and end._is_timed
        return float(sum(end.clock.values()) - sum(self.clock.values()))

    def wait(self, stream=None):
        (stream or self._timeline.current).follow(self.clock)

    def synchronize(self):
        self._timeline.host_waits(self.clock)

    def query(self):
        return self._timeline.query(self.clock)


class Timeline:
    def __init__(self, keeps_up):
        """`keeps_up()` is asked at each `query()`: has the device finished work that nobody waited for?"""
        self.host = {}
        self.operations = []
        self.device_syncs = []  # (operations issued before it, source)
        self.streams = []
        self.default = self._current = self.new_stream("default stream")
        self.switches = [(0, self.default)]  # (autograd's next sequence number, the stream current from then on)
        self.catch_up = lambda: None  # set while autograd chooses the stream
        self._keeps_up = keeps_up

    def new_stream(self, name=None):
        self.streams.append(Stream(self, name or f"stream {len(self.streams)}"))
        return self.streams[-1]

    @property
    def current(self):
        self.catch_up()
        return self._current

    @current.setter
    def current(self, stream):
        if stream is not self._current:
            self._current = stream
            self.switches.append((torch.autograd._get_sequence_nr(), stream))

    def host_waits(self, clock):
        self.host = merged(self.host, clock)

    def query(self, clock):
        if self._keeps_up():
            self.host_waits(clock)
        return self.has_passed(clock)

    def has_passed(self, clock):
        return merged(self.host, clock) == self.host

    def synchronize(self):
        self.device_syncs.append((len(self.operations), caller()))
        for stream in self.streams:
            self.host_waits(stream.clock)
