# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Says where a rank is in its training, from the stacks of its threads. That costs nothing until somebody asks."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch

_FIXES = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), os.path.dirname(_FIXES), "<")


class Whereabouts(NamedTuple):
    text: str
    may_wait: bool  # for other ranks


def frames_of(thread: int) -> list[FrameType]:
    """The outermost first."""
    innermost = sys._current_frames().get(thread)
    return [] if innermost is None else [frame for frame, _ in traceback.walk_stack(innermost)][::-1]


def whereabouts(engines: Iterable[Any], thread: int) -> Whereabouts:
    """``thread`` runs the script."""
    frames = frames_of(thread)
    communicates = any(_module_of(frame).startswith("torch.distributed") for frame in frames[-1:])
    waiting = ", in a collective" if communicates else ""
    engines = list(engines)
    for engine in engines:
        if (activity := _activity(engine, frames)) is not None:
            return Whereabouts(f"in {activity}{waiting}", True)
    done = max((engine.micro_steps for engine in engines), default=0)
    own = [frame for frame in frames if not frame.f_code.co_filename.startswith(_LIBRARIES)] or frames
    line = "".join(f", at {frame.f_code.co_filename}:{frame.f_lineno}" for frame in own[-1:])
    return Whereabouts(f"outside the model after micro-batch {done}{line}{waiting}", communicates)


def _activity(engine: Any, frames: list[FrameType]) -> str | None:
    names = {id(module): name for name, module in engine.module.named_modules()}
    called = [names.get(id(frame.f_locals.get("self"))) for frame in frames if _calls_a_module(frame)]
    modules = [name for name in called if name is not None]
    methods = [
        frame.f_code.co_name
        for frame in frames
        if _module_of(frame) == "deepspeed.runtime.engine" and frame.f_locals.get("self") is engine
    ]
    micro_batch = f"micro-batch {engine.micro_steps + 1}"
    if "backward" in methods or any(_module_of(frame) == "torch.autograd" for frame in frames):
        module = _module_in_backward(engine)
        return f"the backward of {micro_batch}" + (f", in {module}" if module else "")
    if modules or "forward" in methods:
        return f"the forward of {micro_batch}, in {modules[-1] if modules and modules[-1] else 'the model itself'}"
    return f"engine.{methods[0]}() at {micro_batch}" if methods else None


def _module_in_backward(engine: Any) -> str | None:
    """That of the weight which a fix has been called for. Autograd has a thread per device."""
    names = {id(param): name for name, param in engine.module.named_parameters()}
    for frame in (frame for thread in sys._current_frames() for frame in frames_of(thread)):
        code = frame.f_code
        if code.co_filename.startswith(_FIXES) and code.co_varnames[1:2] in (("param",), ("params",)):
            given = frame.f_locals.get(code.co_varnames[1])
            found = [names.get(id(param), "") for param in (given if isinstance(given, list) else [given])]
            return ".".join(os.path.commonprefix([name.split(".")[:-1] for name in found]))
    return None


def _calls_a_module(frame: FrameType) -> bool:
    return frame.f_code is torch.nn.Module.__call__.__code__


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
