# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Says where every rank is when a job has stalled. It only ever logs: a rank may merely be slow.

Note [Locating a stall]
    Each process has a thread that counts its micro-batches and collectives now and then. A rank that has made none for
    a minute posts a question in the rendezvous store, unless another has. A rank looks for one only while it finishes
    no micro-batch, which keeps the load on the store low. If all answer that they are between the same two
    passes and collectives, none is waiting, and there is nothing to report.
"""

import atexit
import contextlib
import json
import secrets
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from os.path import commonprefix
from typing import Any

from deepspeed.accelerator import get_accelerator
from deepspeed.utils import logger

from ..common.activity import Activity
from ..common.c10d import StoreError, own_rank, ranks_of
from ..common.rank_check import listed, named, rendezvous_store
from ..common.settings import BLOCK
from ..common.torch_private import count_collectives

STALL_SECONDS = 60.0
_LOOKS = 60  # in that time
_LOOKS_TO_ANSWER = 10
_QUESTION = f"{BLOCK}/stall"
_BETWEEN = "between passes"
_ADVICE = (
    "If a rank is only slow, say because it saves a checkpoint, training will go on. Otherwise, give every rank as "
    "many batches, and have each call the model, run backward and step as often as the others. Ranks may run "
    "different modules, unless forward or backward has collectives of its own, as GatheredParameters has."
)

_watch: "_Watch | None" = None


def watch_for_stalls(
    engine: Any, activity: Callable[[], Activity | None], at_standstill: Callable[[], object] | None = None
) -> None:
    """Both are methods, which another thread calls.

    ``activity`` gives None between passes. ``at_standstill`` is called each second in which no collective begins.
    """
    global _watch
    if (store := rendezvous_store()) is None:
        return
    if _watch is None or not _watch.is_alive():
        store.set(_QUESTION, "")  # an earlier attempt at the job may have left one
        _watch = _Watch()
    _watch.engines[engine] = weakref.WeakMethod(activity)
    if at_standstill is not None:
        _watch.at_standstill[engine] = weakref.WeakMethod(at_standstill)
    if _watch.ident is None:
        _watch.start()


@atexit.register
def _stop() -> None:
    """A thread that is in torch's code when the interpreter ends can abort the process."""
    if _watch is not None and _watch.is_alive():
        _watch.stopped.set()
        _watch.join(timeout=1)


class _Watch(threading.Thread):
    """Ends with its last engine. See Note [Locating a stall]."""

    def __init__(self) -> None:
        super().__init__(name=f"{BLOCK} stall watch", daemon=True)
        self.engines: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.at_standstill: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.stopped = threading.Event()
        self._device = get_accelerator().current_device()
        self._asked = self._answered = ""
        self._has_been_heard = False  # in this stall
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
        idle, collectives = self._unchanged_for("steps", steps), count_collectives()
        standstill = self._unchanged_for("collectives", (steps, collectives))
        for method in list(self.at_standstill.values()) if standstill else ():
            if (call := method()) is not None:
                call()
        is_stuck = standstill >= STALL_SECONDS
        self._has_been_heard &= is_stuck
        if self._asked and not is_stuck:
            self._withdraw(store)
        if idle < STALL_SECONDS / 2 or self._asked:
            return
        own = secrets.token_hex(8) if is_stuck and not self._has_been_heard else ""
        if (question := store.compare_set(_QUESTION, "", own).decode()) in ("", self._answered):
            return
        self._answered, self._has_been_heard = question, is_stuck
        store.set(f"{_QUESTION}/{own_rank()}", json.dumps([question, self._whereabouts(), collectives]))
        if question == own:
            self._asked = own
            if not self.stopped.wait(_LOOKS_TO_ANSWER * STALL_SECONDS / _LOOKS):
                self._report(store)

    def _withdraw(self, store: Any) -> None:
        store.compare_set(_QUESTION, self._asked, "")
        self._asked = ""

    def _whereabouts(self) -> str:
        for engine, method in self.engines.items():
            if (ask := method()) is not None and (activity := ask()) is not None:
                return f"in the {activity.phase} of micro-batch {engine.micro_steps + 1}{_module(engine, activity)}"
        return f"{_BETWEEN}, after micro-batch {max(engine.micro_steps for engine in self.engines)}"

    def _unchanged_for(self, name: str, value: object) -> float:
        if name not in self._marks or self._marks[name][0] != value:
            self._marks[name] = value, time.monotonic()
            return 0
        return time.monotonic() - self._marks[name][1]

    def _report(self, store: Any) -> None:
        answers = {}
        for rank in ranks_of(None):
            question, *answer = json.loads(store.compare_set(f"{_QUESTION}/{rank}", "", "") or '[""]')
            answers[rank] = answer if question == self._asked else None
        fewest = min(answer[1] for answer in answers.values() if answer)
        ranks_at = defaultdict(list)
        for rank, answer in answers.items():
            place, collectives = answer or ("no answer, so still training, or gone", fewest)
            ranks_at[place + ", and has begun more collectives than others" * (collectives > fewest)].append(rank)
        if len(ranks_at) == 1 and next(iter(ranks_at)).startswith(_BETWEEN):
            self._withdraw(store)
            return
        places = listed([f"{named(ranks)}: {place}" for place, ranks in ranks_at.items()], "\n  ")
        logger.warning(f"{BLOCK}: rank {own_rank()} has stood for {STALL_SECONDS:g} seconds.\n  {places}\n{_ADVICE}")


def _module(engine: Any, activity: Activity) -> str:
    given = set(map(id, activity.params))
    paths = [name.split(".")[:-1] for name, param in engine.module.named_parameters() if id(param) in given]
    names = (name for name, module in engine.module.named_modules() if module is activity.module)
    name = next(names, ".".join(commonprefix(paths)))
    return name and f", in {name}"
