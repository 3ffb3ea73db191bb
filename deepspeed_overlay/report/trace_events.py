"""Keeps what the report needs of a trace's events, as they are parsed. Times are in microseconds."""

import enum
import math
import re
from array import array
from collections import defaultdict
from typing import Any, NamedTuple

from ..observe import RECOMPUTATION_LABEL
from .timestamps import number

_AUTOGRAD_NODE = "autograd::engine::evaluate_function: "
_COLLECTIVE = re.compile(r"(void )?[nr]ccl\w*Kernel")
_FEW_ELEMENTS = 1024  # a norm, an overflow flag or a loss, and no gradient
_ELEMENT_BYTES = {"Half": 2, "BFloat16": 2, "Float": 4, "Double": 8}
_LABELS_OF_FIXES = ("zero_overlay::wait_for_reductions", "zero_overlay::release_weight")


class Work(enum.IntEnum):
    """The kind of an operation on the GPU."""

    COMPUTE = 0
    COPY = 1
    REDUCTION = 2  # of gradients, as far as the trace tells
    GATHER = 3
    OTHER_COLLECTIVE = 4


class Caller(enum.IntEnum):
    """The part of training from which the host launched an operation."""

    OUTSIDE_BACKWARD = 0
    GRADIENT_HOOK = 1  # where ZeRO fills its buckets
    BACKWARD = 2
    UNKNOWN = 3  # perhaps a node whose times were skipped


class Message(NamedTuple):
    """A reduction. What the trace doesn't tell is 0."""

    nbytes: float
    ranks: float
    reaches_all: bool


class Collector:
    """The fields of a trace's events that the report needs, in compact arrays."""

    def __init__(self) -> None:
        self.operations = array("d")  # start, duration, device, stream, correlation, work
        self.collectives: dict[int, tuple[str, str]] = {}
        self.messages: dict[int, Message] = {}
        self.launches: dict[Any, array[float]] = defaultdict(lambda: array("d"))  # by thread: correlation, time
        self.nodes: dict[tuple[Any, Caller], array[float]] = defaultdict(lambda: array("d"))  # start, duration
        self.updates, self.update_lengths = array("d"), array("d")
        self.recomputations = array("d")  # start, duration
        self.profiler_end = -math.inf
        self.events = 0
        self.has_fixes = False
        self._numbers: dict[Any, int] = {}
        self._descriptions: dict[tuple[str, str], tuple[str, str]] = {}

    def add(self, event: dict[str, Any]) -> None:
        self.events += 1
        if event.get("ph") != "X":
            return
        category, name = event.get("cat", "").lower(), event.get("name", "")
        if category == "cpu_op":
            if name.startswith(_AUTOGRAD_NODE):
                caller = Caller.GRADIENT_HOOK if name.endswith("AccumulateGrad") else Caller.BACKWARD
                self.nodes[event["tid"], caller].extend((number(event.get("ts")), number(event.get("dur"))))
        elif category in ("cuda_runtime", "cuda_driver", "runtime"):
            if (correlation := _correlation(event)) >= 0:
                self.launches[event["tid"]].extend((correlation, number(event.get("ts"))))
        elif category in ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"):
            self._add_operation(event, name, Work.COMPUTE if category == "kernel" else Work.COPY)
        elif category == "user_annotation" and name.startswith("Optimizer.step#"):
            self.updates.append(number(event.get("ts")))
            self.update_lengths.append(number(event.get("dur")))
        elif category == "user_annotation" and name == RECOMPUTATION_LABEL:
            self.recomputations.extend((number(event.get("ts")), number(event.get("dur"))))
        elif category == "user_annotation" and name in _LABELS_OF_FIXES:
            self.has_fixes = True
        elif category == "trace":
            self.profiler_end = max(self.profiler_end, number(event.get("ts")) + number(event.get("dur")))

    def _add_operation(self, event: dict[str, Any], name: str, work: Work) -> None:
        args = event.get("args", {})
        if _COLLECTIVE.match(name):
            what, size = str(args.get("Collective name", name.partition("(")[0])), args.get("In msg nelems")
            kind = what.lower().replace("_", "")
            if (work := _work_of(kind, size)) is Work.REDUCTION:
                nbytes = float(size or 0) * _ELEMENT_BYTES.get(args.get("dtype"), 0)
                ranks = float(args.get("Group size") or 0)
                self.messages[len(self.operations) // 6] = Message(nbytes, ranks, "allreduce" in kind)
            group = f"{args.get('Process Group Name', '')} {args.get('Process Group Ranks', '')}"
            description = (group, what)
            if not re.fullmatch("send|recv|.*_sendrecv", what.lower()):  # a message between two ranks is no meeting
                self.collectives[len(self.operations) // 6] = self._descriptions.setdefault(description, description)
        device, stream = (self._numbers.setdefault(event[key], len(self._numbers)) for key in ("pid", "tid"))
        times = number(event.get("ts")), number(event.get("dur"))
        self.operations.extend((*times, device, stream, _correlation(event), work))


def _correlation(event: dict[str, Any]) -> float:
    value = event.get("args", {}).get("correlation")
    return -1.0 if value is None else float(value)


def _work_of(what: str, size: int | None) -> Work:
    if "gather" in what:
        return Work.GATHER
    return (
        Work.REDUCTION if "reduce" in what and (size is None or float(size) > _FEW_ELEMENTS) else Work.OTHER_COLLECTIVE
    )
