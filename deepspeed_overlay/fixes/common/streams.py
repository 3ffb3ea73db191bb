# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The accelerator's streams and events, whose classes are known only at run time, and labels for their waits."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

import torch
from deepspeed.accelerator import get_accelerator

from .torch_private import current_stream_key, is_profiling

Stream = Any
Event = Any

_streams: dict[object, Stream] = {}


def record_event(stream: Stream) -> Event:
    """An event that passes once the work queued on ``stream`` so far has run."""
    event = get_accelerator().Event()
    event.record(stream)
    return event


def communication_stream() -> Stream:
    """A stream whose kernels go ahead of those that compute, behind which each would wait its turn."""
    return get_accelerator().Stream(priority=-1)


def switched_to(stream: Stream) -> AbstractContextManager[Any]:
    """As the accelerator's ``stream()``, at a fraction of the host time where torch allows. It doesn't nest."""
    context: AbstractContextManager[Any] = stream if hasattr(stream, "__enter__") else get_accelerator().stream(stream)
    return context


def current_stream() -> Stream:
    """As the accelerator's, which on CUDA spends microseconds on making a new object each time."""
    accelerator = get_accelerator()
    if accelerator.device_name() != "cuda":
        return accelerator.current_stream()
    key = current_stream_key()
    if key not in _streams:
        _streams[key] = accelerator.current_stream()
    return _streams[key]


def is_capturing() -> bool:
    """Whether the current stream's work goes into a CUDA graph, where an event can't be timed or asked."""
    is_cuda = get_accelerator().device_name() == "cuda"
    return is_cuda and torch.cuda.is_current_stream_capturing()  # the accelerator can't tell #ignore-cuda


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def labelled(name: str) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """As ``record_function``, which takes microseconds even when no profiler runs."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            if not is_profiling():
                return function(*args, **kwargs)
            with torch.profiler.record_function(f"zero_overlay::{name}"):
                return function(*args, **kwargs)

        return call

    return decorate
