"""``DS_OVERLAY_RECORD``: a memory snapshot of the first steps, and then a trace of two more.

They are of different steps, since recording memory slows the host. Once training has begun, no fault here stops it.
"""

import atexit
import contextlib
import errno
import gzip
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from ..compat.obstacles import carries_no_reduction_over
from ..fixes.common.engine_log import announce
from ..fixes.common.memory import device_bytes, peak_bytes
from ..fixes.common.settings import BLOCK, switched_off
from ..fixes.offload.device_state import BYTES_PER_WEIGHT
from . import RECORD_VARIABLE, WARM_UP_STEPS
from .recomputation import Recomputations
from .steps import Observer, wrap

_FIRST_TRACED = WARM_UP_STEPS + 2  # the step between lets the profiler warm up, and the ranks fall in step again
_LAST_TRACED = _FIRST_TRACED + 1
_MOST_ALLOCATIONS = 500_000  # the latest are kept
_SCRIPT_PROFILES = "the script runs a profiler of its own"


class Recorder(Observer):
    """The observer that writes a job's memory snapshot and its trace."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stem = ""  # of this rank's files, once it has begun
        self._records_memory = self._owns_history = False
        self._profile: Any = None
        self._recomputations: Recomputations | None = None
        self._steps = self._peak = 0
        self._is_starting = self._script_profiles = self._has_ended = False
        atexit.register(self._at_exit, os.getpid())
        wrap(torch.autograd.profiler.profile, "_prepare_trace", self._give_way)
        wrap(torch.autograd.profiler.emit_nvtx, "__enter__", self._give_way)
        wrap(torch.autograd.profiler.emit_itt, "__enter__", self._give_way)
        wrap(torch.cuda.memory, "_record_memory_history", self._disown_history)

    def engine_begins(self) -> None:
        if self._stem:
            return
        self._check_folder()
        system = "stock-" * switched_off()
        self._stem = f"{system}{time.strftime('%Y%m%d-%H%M%S')}-rank{torch.distributed.get_rank()}"
        atexit.register(self._at_exit, os.getpid())  # again, in a rank that was forked after the import
        if get_accelerator().device_name() != "cuda":
            announce(f"{RECORD_VARIABLE} finds no GPU, so `ds_overlay report` won't be able to read what it records")
        else:
            with self._or_say("the memory snapshot"):
                if not torch._C._cuda_isHistoryEnabled():
                    torch.cuda.memory._record_memory_history(
                        context="alloc", stacks="python", max_entries=_MOST_ALLOCATIONS
                    )
                    self._owns_history = True
                self._records_memory = True

    def step_ends(self, engine: Any, overflowed: bool) -> None:
        if overflowed:  # such a step lacks the update, and at first the optimizer's state
            return
        self._steps = number = self._steps + 1
        if number > _LAST_TRACED:
            return
        self._peak = max(self._peak, peak_bytes())
        if number == WARM_UP_STEPS:
            self._end_snapshot()
        with self._or_say("the trace"):
            if number == _FIRST_TRACED - 2:
                self._prepare_trace()
                self._recomputations = Recomputations(engine)
            elif number == _FIRST_TRACED - 1 and self._profile is not None:
                self._profile.step()
                recomputed_bytes = self._recomputations.nbytes() if self._recomputations else 0
                self._profile.add_metadata_json(BLOCK, json.dumps(facts_of(engine, self._peak, recomputed_bytes)))
            elif number == _LAST_TRACED:
                self._end_trace()

    def _check_folder(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(f"{RECORD_VARIABLE}={self._folder} can't be written: {error.strerror}") from None

    def _give_way(self, start: Callable[..., Any], profiler: Any, *args: Any, **kwargs: Any) -> Any:
        """A second profiler would raise in the script, or crash it."""
        if profiler.enabled and not self._is_starting:
            self._script_profiles = True
            profile, self._profile = self._profile, None
            if profile is not None:
                with self._or_say("the trace"):
                    profile.stop()
                    raise RuntimeError(_SCRIPT_PROFILES)
        return start(profiler, *args, **kwargs)

    def _disown_history(self, record: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """There is one for the process, and a script that has asked for it must keep it."""
        self._owns_history = False
        return record(*args, **kwargs)

    def _prepare_trace(self) -> None:
        if self._script_profiles or torch.autograd._profiler_enabled():
            raise RuntimeError(_SCRIPT_PROFILES)
        profile = torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1))
        self._is_starting = True
        try:
            profile.start()
        finally:
            self._is_starting = False
        self._profile = profile

    def _end_snapshot(self) -> None:
        if self._records_memory:
            self._records_memory = False
            with self._or_say("the memory snapshot"):
                try:
                    self._write("memory.pickle.gz", lambda path: torch.cuda.memory._dump_snapshot(str(path)))
                finally:
                    if self._owns_history:
                        torch.cuda.memory._record_memory_history(None)

    def _end_trace(self) -> None:
        if self._recomputations is not None:
            self._recomputations.close()
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()
            if self._steps >= _FIRST_TRACED:
                self._write("trace.json.gz", lambda path: _export(profile, path))

    def _at_exit(self, owner: int) -> None:
        if os.getpid() != owner or self._steps >= _LAST_TRACED or self._has_ended:
            return
        self._has_ended = True
        if not self._stem:
            if os.environ.get("RANK") == "0":  # a launcher imports DeepSpeed too
                print(f"{BLOCK}: nothing was recorded, since the job ended before it built an engine", file=sys.stderr)
            return
        self._end_snapshot()
        with self._or_say("the trace"):
            self._end_trace()
            if self._steps < _FIRST_TRACED:
                raise RuntimeError(f"it begins with step {_FIRST_TRACED}, and the job ended after {self._steps}")

    def _write(self, name: str, dump: Callable[[Path], None]) -> None:
        """The file appears whole or not at all."""
        with tempfile.TemporaryDirectory(prefix=".", dir=self._folder) as scratch:
            plain, packed = Path(scratch, "plain"), Path(scratch, "packed")
            dump(plain)
            with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=1) as target:
                shutil.copyfileobj(source, target)
            path = packed.replace(self._folder / f"{self._stem}.{name}")
        if torch.distributed.is_initialized() and torch.distributed.get_rank() == 0:
            print(f"[Rank 0] {BLOCK}: recorded {path}", flush=True)

    @contextlib.contextmanager
    def _or_say(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the profiler and the disk raise many kinds
            with contextlib.suppress(OSError):  # the log may be on that disk too
                print(f"{BLOCK}: {self._stem} goes without {what}: {error}", file=sys.stderr, flush=True)


def facts_of(engine: Any, peak: int, recomputed_bytes: int = 0) -> dict[str, int]:
    """What the report's forecast needs, and no trace shows."""
    sizes = [(getattr(p, "ds_numel", p.numel()) * p.element_size(), p.requires_grad) for p in engine.parameters()]
    return {
        "stage": int(engine.zero_optimization_stage()),
        "accumulation": engine.gradient_accumulation_steps(),
        "trained_bytes": sum(size for size, trains in sizes if trains),
        "frozen_bytes": sum(size for size, trains in sizes if not trains),
        "peak_bytes": peak,
        "device_bytes": device_bytes(),
        "each_backward_waits": int(carries_no_reduction_over(engine)),
        "recomputed_bytes": recomputed_bytes,
        "offloaded_state_bytes": _offloaded_state_bytes(engine),
    }


def _offloaded_state_bytes(engine: Any) -> int:
    """This rank's fp32 master weights and moments, if a budget could keep them on the device."""
    offload, adam = engine.zero_offload_optimizer(), getattr(engine.optimizer, "optimizer", None)
    if not (engine.zero_cpu_offload() and offload.pin_memory and type(adam).__name__ == "DeepSpeedCPUAdam"):
        return 0
    trained = (getattr(p, "ds_numel", p.numel()) for p in engine.parameters() if p.requires_grad)
    return int(BYTES_PER_WEIGHT * sum(trained) // engine.seq_dp_world_size)


def _export(profile: Any, path: Path) -> None:
    """The profiler raises nothing when it can't write."""
    profile.export_chrome_trace(str(path))
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2**13))
        if b'"traceName"' not in (end := file.read()) or not end.rstrip().endswith(b"}"):
            raise OSError("it was cut short. Is the disk full?")
