"""Takes one agreement among the ranks away, for the mutation check. Each rank then goes by its own value."""

import contextlib
import sys
import types
from unittest import mock

from .subject import mechanism

OWN_ANSWERS = {
    "differs": lambda number: False,
    "intersection": set,
    "max": list,
    "min": list,
    "of_each_rank": lambda number: [number] * 2,
    "share": lambda value: ([] if value is None else [value], True),
    "start_max": lambda numbers: types.SimpleNamespace(result=lambda: list(numbers)),
    "union": set,
    "block_until": lambda is_done: None,
    "block_until_all_can_join": lambda: None,
}


def without_agreement(name):
    """`name` is "Status.field", or "module:line:method" for one call, or None to change nothing."""
    if name is None:
        return contextlib.nullcontext()
    return _own_field(name.removeprefix("Status.")) if name.startswith("Status.") else _own_answer(*name.split(":"))


def _own_answer(module, line, method):
    owners = mechanism("common.rank_sync").RankSync, mechanism("zero3.deadlocks").DeadlockCheck
    owner = mechanism("zero12.bucket_sender").BucketSender if method == "start_max" else owners["block" in method]
    real = getattr(owner, method)

    def call(self, *args):
        caller = sys._getframe(1)
        is_mutant = (caller.f_globals["__name__"], caller.f_lineno) == (module, int(line))
        return OWN_ANSWERS[method](*args) if is_mutant else real(self, *args)

    return mock.patch.object(owner, method, call)


@contextlib.contextmanager
def _own_field(field):
    metadata = mechanism("zero3.metadata")
    index, fields = metadata.Status._fields.index(field), len(metadata.Status._fields)
    sync = mechanism("common.rank_sync").RankSync
    real = sync.start_polled_max

    def start(self, numbers):
        pending = real(self, numbers)

        def result():
            greatest = pending.result()
            greatest[index::fields] = numbers[index::fields]
            return greatest

        return types.SimpleNamespace(is_done=pending.is_done, result=result)

    with mock.patch.object(sync, "start_polled_max", start):
        yield
