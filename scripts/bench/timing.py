"""Runs a trainer's steps on one link after another, and takes their time, memory and traffic."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .jobs import LINKS, Job
from .network import network
from .systems import Trainer

Figures = dict[str, Any]


class Passes:
    """Milliseconds per micro-batch and GB, from the first forward to the end of the last backward's reductions."""

    def __init__(self, job: Job, trainer: Trainer, tokens: torch.Tensor) -> None:
        self._job, self._trainer, self._tokens = job, trainer, tokens
        self.recorded: tuple[Callable[[], object], Callable[[], object]] = self._passes, trainer.step

    def rows(self, links: list[str], count: int) -> Iterator[Figures]:
        network.use_between_rows()
        # Stock ZeRO-3 records its trace in the second step, and first follows it in the third.
        first = max(self._step()["peak"] for _ in range(3 if self._job.zero["stage"] == 3 else 1))
        for link in links:
            network.use(network.machine or LINKS[link])
            steps = [self._step() for _ in range(count)]
            self._trainer.check()
            memory = {key: max(step[key] for step in steps) for key in ("resident", "peak", "reserved")}
            yield _figures(link, [step["ms"] for step in steps], first=first, **memory)

    def _step(self) -> dict[str, float]:
        result = {"resident": _settle()}
        start = time.perf_counter()
        self._passes()
        result["ms"] = (time.perf_counter() - start) * 1000 / self._job.accumulation
        result |= _peaks()
        self._trainer.step()
        return result

    def _passes(self) -> None:
        for micro_batch in range(self._job.accumulation):
            if micro_batch:
                self._trainer.step()  # updates nothing
            loss = self._trainer.forward(input_ids=self._tokens)[0].mean()
            network.begin_backward()
            self._trainer.backward(loss)
        _synchronize()


class WholeSteps:
    """Milliseconds and GB of whole optimizer steps, which follow each other with no wait for the device.

    A step is timed from the end of its first forward to the end of the next step's. By then the last update's weights
    have all arrived and no gradient has left, so what hides under a forward counts once, and the link can change with
    no step spent on settling.
    """

    def __init__(self, job: Job, trainer: Trainer, tokens: torch.Tensor, warm_up: int) -> None:
        self._job, self._trainer, self._tokens = job, trainer, tokens
        self._vocabulary, self._peak = int(tokens.max()) + 1, 0.0
        self._lengths = itertools.cycle(job.lengths or [job.batch[1]])
        self._warm_up = warm_up
        self.recorded: tuple[Callable[[], object], Callable[[], object]] = self._cycle, lambda: None

    def rows(self, links: list[str], count: int) -> Iterator[Figures]:
        network.use_between_rows()
        _settle()
        for _ in range(self._warm_up):
            self._forward()
            self._finish_step()
        first, resident = _peaks()["peak"], _settle()
        self._forward()
        for link in links:
            self._peak = _settle()
            network.use(network.machine or LINKS[link])
            marks = [_mark()]
            for _ in range(count):
                self._cycle()
                marks.append(_mark())
            _synchronize()
            times = [_between(start, end) for start, end in itertools.pairwise(marks)]
            figures = _figures(link, times, first=first, resident=resident, **_peaks() | {"peak": self._peak})
            self._trainer.check()
            if not math.isfinite(loss := self._loss.item()):
                raise FloatingPointError(f"the loss is {loss}")
            yield figures
        network.use_between_rows()
        self._finish_step()
        _synchronize()

    def _cycle(self) -> None:
        self._finish_step()
        self._forward()

    def _forward(self) -> None:
        """On a repeated batch, every step would change as many weights as the first does."""
        tokens = torch.randint_like(self._tokens, self._vocabulary)[:, : next(self._lengths)]
        self._loss: torch.Tensor = self._trainer.forward(input_ids=tokens, labels=tokens)[0]

    def _finish_step(self) -> None:
        for micro_batch in range(self._job.accumulation):
            if micro_batch:
                self._forward()
            network.begin_backward()
            self._trainer.backward(self._loss)
            del self._loss
            self._trainer.step()
            self._peak = max(self._peak, _peaks()["peak"])  # a memory budget may reset it as a pass begins


class Generations:
    """Milliseconds of one greedy generation from a short prompt, between two steps."""

    def __init__(self, job: Job, trainer: Trainer, tokens: torch.Tensor) -> None:
        self._job, self._trainer, self._tokens = job, trainer, tokens
        self.recorded: tuple[Callable[[], object], Callable[[], object]] = self._generate, self._train

    def rows(self, links: list[str], count: int) -> Iterator[Figures]:
        for _ in range(2):
            self._train()
        first = _peaks()["peak"]
        for link in links:
            network.use(network.machine or LINKS[link])
            resident = _settle()
            times = []
            for _ in range(count):
                self._train()
                times.append(self._generate())
            yield _figures(link, times, first=first, resident=resident, **_peaks())

    def _train(self) -> None:
        self._trainer.backward(self._trainer.forward(input_ids=self._tokens, labels=self._tokens)[0])
        self._trainer.step()
        _synchronize()

    def _generate(self) -> float:
        engine: Any = self._trainer.forward
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), self._job.generates)
        start = time.perf_counter()
        engine.eval()
        engine.module.generate(self._tokens[:, :16], use_cache=True, synced_gpus=False, pad_token_id=0, **lengths)
        _synchronize()
        engine.train()
        return (time.perf_counter() - start) * 1000


def _figures(link: str, times: list[float], **memory: float) -> Figures:
    return {
        "link": link,
        "ms": statistics.median(times),
        "fastest": min(times),
        "slowest": max(times),
        **memory,
        "above": memory["peak"] - memory["resident"],
        "sent": network.sent / len(times) / 1e9,
        "collectives": network.collectives / len(times),
    }


def _mark() -> Any:
    if not torch.cuda.is_available():
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _between(start: Any, end: Any) -> float:
    return (end - start) * 1000 if isinstance(start, float) else start.elapsed_time(end)


def _synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _settle() -> float:
    """Starts the peaks anew, and returns the GB that are resident."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.empty(1, device="cuda")  # makes the allocator take back what record_stream withheld
        torch.cuda.reset_peak_memory_stats()
    return gigabytes("allocated_bytes.all.current")


def _peaks() -> dict[str, float]:
    return {"peak": gigabytes("active_bytes.all.peak"), "reserved": gigabytes("reserved_bytes.all.peak")}


def gigabytes(statistic: str) -> float:
    """``memory_stats`` would take long enough to show in a step."""
    if not torch.cuda.is_available():
        return 0.0
    kind, pool, measure = statistic.split(".")
    return float(torch.cuda.memory_stats_as_nested_dict()[kind][pool][measure] / 1e9)
