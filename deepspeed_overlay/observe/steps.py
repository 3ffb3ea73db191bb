"""Tells observers of the engines' starts, losses and updates. It leans on no fix, and holds no engine."""

import contextlib
import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..seams import standing_in
from . import RECORD_VARIABLE, TRIAL_STEPS_VARIABLE, TRIAL_VARIABLE, TRIAL_WARM_UP_VARIABLE, WARM_UP_STEPS


class Observer:
    """The base of whatever follows a job's steps. Each method does nothing by default."""

    def engine_begins(self) -> None:
        """The rank has its device, and DeepSpeed has yet to allocate anything."""

    def engine_is_ready(self, engine: Any) -> None:
        pass

    def backward_begins(self, loss: Any, unscaled: Any, is_divided: bool) -> None:
        """``unscaled`` lacks fp16's scale. ``is_divided`` says that the script has divided by the accumulation."""

    def step_begins(self, engine: Any) -> None:
        """Before the update, and only of the first engine that makes a step."""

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

        warm_up = int(os.environ.get(TRIAL_WARM_UP_VARIABLE, WARM_UP_STEPS))
        _observers.append(Trial(Path(folder), int(os.environ[TRIAL_STEPS_VARIABLE]), warm_up))
    _Steps(_observers).install()


class _Steps:
    """The wrappers on DeepSpeed's engine that call the observers."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers
        self._leader: weakref.ref[Any] | None = None
        self._in_backward = False
        self._last_scaled: tuple[weakref.ref[Any], Any] | None = None  # what engine.scale() returned, and was given

    def install(self) -> None:
        import torch
        from deepspeed.runtime.engine import DeepSpeedEngine

        wrap(DeepSpeedEngine, "_configure_distributed_model", self._begin)
        wrap(DeepSpeedEngine, "__init__", self._initialize)
        wrap(DeepSpeedEngine, "_take_model_step", self._update)
        wrap(DeepSpeedEngine, "backward", self._engine_backward)
        wrap(torch.Tensor, "backward", self._tensor_backward)
        if hasattr(DeepSpeedEngine, "scale"):
            wrap(DeepSpeedEngine, "scale", self._scale)

    def _begin(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        for observer in self._observers:
            observer.engine_begins()
        stock(*args, **kwargs)

    def _initialize(self, stock: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        stock(engine, *args, **kwargs)
        for observer in self._observers:
            observer.engine_is_ready(engine)

    def _scale(self, stock: Callable[..., Any], engine: Any, loss: Any) -> Any:
        scaled = stock(engine, loss)
        self._last_scaled = weakref.ref(scaled), loss.detach()
        return scaled

    def _engine_backward(self, stock: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(stock).bind_partial(engine, loss, *args, **kwargs).arguments if args else kwargs
        with self._backward(loss, is_divided=not given.get("scale_wrt_gas", True)):
            return stock(engine, loss, *args, **kwargs)

    def _tensor_backward(self, stock: Callable[..., Any], loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._backward(loss, is_divided=False):
            return stock(loss, *args, **kwargs)

    @contextlib.contextmanager
    def _backward(self, loss: Any, is_divided: bool) -> Iterator[None]:
        """Tells of the script's own call, and of none of those inside it."""
        was_in_backward, scaled = self._in_backward, self._last_scaled
        for observer in () if was_in_backward else self._observers:
            observer.backward_begins(loss, scaled[1] if scaled and scaled[0]() is loss else loss, is_divided)
        self._in_backward = True
        try:
            yield
        finally:
            self._in_backward = was_in_backward

    def _update(self, stock: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        if self._leader is None or self._leader() is None:
            self._leader = weakref.ref(engine)
        observers = self._observers if self._leader() is engine else ()
        for observer in observers:
            observer.step_begins(engine)
        skipped = engine.skipped_steps
        stock(engine, *args, **kwargs)
        for observer in observers:
            observer.step_ends(engine, engine.skipped_steps != skipped)


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    setattr(owner, name, standing_in(wrapper, getattr(owner, name)))
