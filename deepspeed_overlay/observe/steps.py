"""Tells observers of the engines' starts, losses and updates. It leans on no fix, and holds no engine."""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..seams import standing_in
from . import RECORD_VARIABLE, TRIAL_STEPS_VARIABLE, TRIAL_VARIABLE


class Observer:
    """The base of whatever follows a job's steps. Each method does nothing by default."""

    def engine_begins(self) -> None:
        """The rank has its device, and DeepSpeed has yet to allocate anything."""

    def engine_is_ready(self, engine: Any) -> None:
        pass

    def backward_begins(self, loss: Any) -> None:
        pass

    def step_ends(self, engine: Any, overflowed: bool) -> None:
        """Only of the first engine that makes a step."""


_observers: list[Observer] = []


def observe_if_asked() -> None:
    """DeepSpeed must be importable."""
    if not (os.environ.get(RECORD_VARIABLE) or os.environ.get(TRIAL_VARIABLE)):
        return
    import deepspeed  # noqa: F401 (first, since the hook calls this function as that import ends)

    if _observers:
        return
    if folder := os.environ.get(RECORD_VARIABLE):
        from .recorder import Recorder

        _observers.append(Recorder(Path(folder).expanduser().absolute()))
    if folder := os.environ.get(TRIAL_VARIABLE):
        from .trial import Trial

        _observers.append(Trial(Path(folder), int(os.environ[TRIAL_STEPS_VARIABLE])))
    _Steps(_observers).install()


class _Steps:
    """The wrappers on DeepSpeed's engine that call the observers."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers
        self._leader: weakref.ref[Any] | None = None
        self._in_backward = False

    def install(self) -> None:
        import torch
        from deepspeed.runtime.engine import DeepSpeedEngine

        wrap(DeepSpeedEngine, "_configure_distributed_model", self._begin)
        wrap(DeepSpeedEngine, "__init__", self._initialize)
        wrap(DeepSpeedEngine, "_take_model_step", self._update)
        wrap(DeepSpeedEngine, "backward", self._engine_backward)
        wrap(torch.Tensor, "backward", self._backward)

    def _begin(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        for observer in self._observers:
            observer.engine_begins()
        stock(*args, **kwargs)

    def _initialize(self, stock: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        stock(engine, *args, **kwargs)
        for observer in self._observers:
            observer.engine_is_ready(engine)

    def _engine_backward(self, stock: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        return self._backward(functools.partial(stock, engine), loss, *args, **kwargs)

    def _backward(self, stock: Callable[..., Any], loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The script's own call, and none of those inside it."""
        if self._in_backward:
            return stock(loss, *args, **kwargs)
        for observer in self._observers:
            observer.backward_begins(loss)
        self._in_backward = True
        try:
            return stock(loss, *args, **kwargs)
        finally:
            self._in_backward = False

    def _update(self, stock: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        skipped = engine.skipped_steps
        stock(engine, *args, **kwargs)
        overflowed = engine.skipped_steps != skipped
        if self._leader is None or self._leader() is None:
            self._leader = weakref.ref(engine)
        if self._leader() is engine:
            for observer in self._observers:
                observer.step_ends(engine, overflowed)


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    setattr(owner, name, standing_in(wrapper, getattr(owner, name)))
