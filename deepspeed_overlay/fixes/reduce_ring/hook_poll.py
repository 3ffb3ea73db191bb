# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides how a ZeRO-1/2 backward leaves its gradients in place for the script's hooks, which one rank alone may have.

Note [Hooks on some ranks]
    Each backward begins with a poll of which ranks have hooks. Only a rank that needs the answer waits for it.

    - If every rank waits, and any has hooks, they all send stock's buckets, in rounds. See Note [Buckets for hooks].
    - Otherwise a rank with hooks sends the plan's buckets like the others, only later. That changes no collective.

    Every rank waits if the last poll found hooks. So they do if backward has collectives of its own, since a bucket
    that one rank sent later would fall on the other side of one of those.
"""

from typing import NamedTuple

from .wire import Poll, Wire


class _Answers(NamedTuple):
    """Whether each is true of any rank."""

    has_hooks: int
    lacks_hooks: int
    backward_communicates: int


class HookPoll:
    """This rank's part in the poll of Note [Hooks on some ranks]."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._ballot = wire.new_ballot(len(_Answers._fields))
        self._latest: Poll | None = None

    def all_send_for_hooks(self, has_hooks: bool) -> bool:
        """Every rank calls this once in a backward, before it sends a gradient, and all get the same answer."""
        last = None if self._latest is None else _Answers(*self._latest.result())
        all_wait = last is None or last.has_hooks or last.backward_communicates
        self._latest = self._wire.poll(
            self._ballot, list(_Answers(has_hooks, not has_hooks, self._wire.backward_communicates))
        )
        if not (all_wait or has_hooks):
            return False
        answers = _Answers(*self._latest.result())
        return bool(answers.has_hooks and (all_wait or not answers.lacks_hooks))
