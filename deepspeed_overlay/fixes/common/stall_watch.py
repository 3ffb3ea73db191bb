# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Says where every rank is when a job has stalled. It only ever logs: a rank may merely be slow.

Note [Roll of a stall]
    Each process has a thread that looks at the script's stack now and then. A rank that has stood at one instruction
    for a minute, where it may be waiting for others, posts a question in the rendezvous store, unless another has. A
    rank looks for one only while it finishes no micro-batch, so a job that trains makes no use of the store.
"""

import atexit
import contextlib
import secrets
import threading
import time
import weakref
from collections import defaultdict
from typing import Any

from deepspeed.accelerator import get_accelerator
from deepspeed.utils import logger

from .c10d import StoreError, own_rank, ranks_of
from .rank_check import listed, named, rendezvous_store
from .settings import BLOCK
from .torch_private import count_collectives
from .whereabouts import frames_of, whereabouts

STALL_SECONDS = 60.0
_LOOKS = 12  # in that time
_LOOKS_TO_ANSWER = 2
_QUESTION = f"{BLOCK}/stall"
_ADVICE = (
    "If a rank is only slow, say because it saves a checkpoint, training will go on. Otherwise, give every rank as "
    "many batches, and have each call the model, run backward and step as often as the others. Ranks may run "
    "different modules, unless forward or backward has collectives of its own, as GatheredParameters has."
)

_watch: "_Watch | None" = None


def watch_for_stalls(engine: Any) -> None:
    global _watch
    if (store := rendezvous_store()) is None:
        return
    if _watch is None or not _watch.is_alive():
        store.set(_QUESTION, "")  # an earlier attempt at the job may have left one
        _watch = _Watch(engine)
        _watch.start()
    _watch.engines.add(engine)


@atexit.register
def _stop() -> None:
    """A thread that is in torch's code when the interpreter ends can abort the process."""
    if _watch is not None and _watch.is_alive():
        _watch.stopped.set()
        _watch.join(timeout=1)


class _Watch(threading.Thread):
    """Ends with its last engine. See Note [Roll of a stall]."""

    def __init__(self, engine: Any) -> None:
        super().__init__(name=f"{BLOCK} stall watch", daemon=True)
        self.engines: weakref.WeakSet[Any] = weakref.WeakSet([engine])
        self.stopped = threading.Event()
        self._script = threading.get_ident()
        self._device = get_accelerator().current_device()
        self._asked = self._answered = ""
        self._marks: dict[str, tuple[object, float]] = {}

    def run(self) -> None:
        get_accelerator().set_device(self._device)  # a collection may end an engine in any thread
        while self.engines and not self.stopped.wait(STALL_SECONDS / _LOOKS):
            with contextlib.suppress(RuntimeError, ValueError, AttributeError):  # the script is tearing things down
                try:
                    self._look()
                except StoreError:  # its host has finished
                    return

    def _look(self) -> None:
        if (store := rendezvous_store()) is None:
            return
        steps = sum(engine.micro_steps for engine in self.engines)
        idle = self._unchanged_for("steps", steps)
        stack = [(frame.f_code, frame.f_lasti) for frame in frames_of(self._script)] if idle else []
        is_stuck = self._unchanged_for("stack", (stack, steps, count_collectives())) >= STALL_SECONDS
        if self._asked and not is_stuck:
            store.compare_set(_QUESTION, self._asked, "")
            self._asked = ""
        if idle < STALL_SECONDS / 2 or self._asked:
            return
        question = store.compare_set(_QUESTION, "", "").decode()
        if not question and is_stuck and whereabouts(self.engines, self._script).may_wait:
            own = secrets.token_hex(8)
            question = store.compare_set(_QUESTION, "", own).decode()
            self._asked = own if question == own else ""
        if question and question != self._answered:
            self._answered = question
            store.set(f"{_QUESTION}/{question}/{own_rank()}", whereabouts(self.engines, self._script).text)
        if self._asked and not self.stopped.wait(_LOOKS_TO_ANSWER * STALL_SECONDS / _LOOKS):
            self._report(store)

    def _unchanged_for(self, name: str, value: object) -> float:
        if name not in self._marks or self._marks[name][0] != value:
            self._marks[name] = value, time.monotonic()
            return 0
        return time.monotonic() - self._marks[name][1]

    def _report(self, store: Any) -> None:
        ranks_at = defaultdict(list)
        for rank in ranks_of(None):
            answer = store.compare_set(f"{_QUESTION}/{self._asked}/{rank}", "", "").decode()
            ranks_at[answer or "no answer, so still training, or gone"].append(rank)
        places = listed([f"{named(ranks)}: {place}" for place, ranks in ranks_at.items()], "\n  ")
        logger.warning(
            f"{BLOCK}: rank {own_rank()} has been held up for {STALL_SECONDS:g} seconds.\n  {places}\n{_ADVICE}"
        )
