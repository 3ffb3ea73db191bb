"""Runs the user's own launch command for some steps, and leaves no process of it behind."""

import collections
import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from ..fixes.common.settings import BUDGET_VARIABLE
from ..observe import TRIAL_STEPS_VARIABLE, TRIAL_VARIABLE, TRIAL_WARM_UP_VARIABLE, file_guard
from . import CompareError
from .job import CommandJob, Machine, RankResult, Run, fixes_logged, run_variables, switch

_SHOWN_LINES = 60  # a launcher's own report takes half of them
_GRACE_SECONDS = 10.0


def run(
    command: Sequence[str],
    steps: int,
    warm_up: int,
    patience: float,
    fixes: bool,
    folder: Path,
    show: Callable[[str], None],
    budget: str | None = None,
) -> tuple[CommandJob, Run]:
    """``folder`` is created, and holds the output afterwards. ``patience`` is for the start, and for each step."""
    folder.mkdir()
    file_guard.list_file(folder).touch()
    log = folder / "output.log"
    env = {**os.environ, **run_variables(fixes, budget), "PYTHONUNBUFFERED": "1"}
    env |= {TRIAL_VARIABLE: str(folder), TRIAL_STEPS_VARIABLE: str(steps), TRIAL_WARM_UP_VARIABLE: str(warm_up)}
    show("starting the command")
    try:
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
    except OSError as error:
        raise CompareError(f"can't run {command[0]}: {error.strerror}") from error
    try:
        problem = _watch(process, folder, steps, patience, show)
        found = None if problem else _read(folder / "results")
    finally:
        for path in _end_all(process, folder):
            show(f"couldn't remove {path}, which this run created. Remove it if your job could resume from it.")
    if found is None:
        with log.open(errors="replace") as lines:
            end = "".join(collections.deque(lines, _SHOWN_LINES)).rstrip()
        output_so_far = f"The end of its output, from {log}:\n{end}" if end else "It printed nothing."
        raise CompareError(f"in the {folder.name} run, the command {problem}\n{output_so_far}")
    lost = {
        f"DS_OVERLAY={switch(fixes)}": any(rank["is_stock"] == fixes for rank in found["ranks"]),
        f"{BUDGET_VARIABLE}={budget}": budget and any(rank["budget"] != budget for rank in found["ranks"]),
    }
    if setting := next(filter(lost.__getitem__, lost), None):
        raise CompareError(
            f"{setting} didn't reach every rank of the {folder.name} run. "
            "Take it out of the command and of .deepspeed_env."
        )
    cards = dict(reversed(rank["card"]) for rank in found["ranks"] if rank["card"])
    machine = Machine(len(cards), next(iter(cards.values()), "CPU"))
    job = CommandJob(tuple(command), machine, found["config"], len(found["ranks"]), steps, warm_up)
    return job, Run([RankResult.measured(**rank["results"]) for rank in found["ranks"]], fixes_logged(log))


def _watch(
    process: subprocess.Popen[bytes], folder: Path, steps: int, patience: float, show: Callable[[str], None]
) -> str | None:
    """What went wrong, unless the results come."""
    made, deadline = None, time.monotonic() + patience
    while True:
        code = process.poll()
        if (latest := _read(folder / "progress")) != made:
            made, deadline = latest, time.monotonic() + patience
            show(f"step {made} of {steps}" if made else "the engine has started")
        if (folder / "stopped").exists() and (reason := (folder / "stopped").read_text(errors="replace")):
            return reason
        if (folder / "results").exists():
            return None
        if code is not None or time.monotonic() > deadline:
            return _problem(code, made, steps, patience)
        time.sleep(0.05)


def _problem(code: int | None, made: int | None, steps: int, patience: float) -> str:
    when = "before it started a DeepSpeed engine" if made is None else f"after {made} of {steps} optimizer steps"
    if code:
        return f"failed with {f'signal {-code}' if code < 0 else f'exit code {code}'}, {when}."
    what = "ended" if code == 0 else f"was stopped, with no progress for {patience:g} s (see --timeout),"
    if made is None:
        return f"{what} {when}. Does it use DeepSpeed on this machine, in a Python that has deepspeed-overlay?"
    return f"{what} {when}.{f' Give it more to do, or pass --steps {made}.' * (code == 0 and made > 0)}"


def _read(path: Path) -> Any:
    return json.loads(path.read_text()) if path.exists() else None


def _end_all(process: subprocess.Popen[bytes], folder: Path) -> list[Path]:
    """Asks first, so that a launcher can end its ranks on other nodes. A second Ctrl-C waits until that is done."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        known = _family(process, folder)
        _send(signal.SIGTERM, known)
        (folder / "results").unlink(missing_ok=True)
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline + _GRACE_SECONDS:  # one that is stuck in a driver can't be killed
            if not (known := [each for each in dict.fromkeys(known + _family(process, folder)) if _lives(each)]):
                break
            if time.monotonic() > deadline:
                _send(signal.SIGKILL, known)
            time.sleep(0.05)
        process.poll()
        return file_guard.remove(file_guard.listed(folder))  # what couldn't be removed
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _family(process: subprocess.Popen[bytes], folder: Path) -> list[psutil.Process]:
    """Parents first, or a shell would go on to its next command. An orphan is known by its environment."""
    family = []
    if process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [head := psutil.Process(process.pid), *head.children(recursive=True)]
    for other in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if other not in family and other.environ().get(TRIAL_VARIABLE) == str(folder):
                family.append(other)
    return family


def _lives(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _send(number: int, processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
