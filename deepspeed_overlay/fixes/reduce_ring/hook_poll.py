# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides how a ZeRO-1/2 backward leaves its gradients in place for the script's hooks, which one rank alone may have.

Note [Hooks on some ranks]
    Each backward begins with a poll of which ranks have hooks. A rank with hooks waits for the answer, and usually no
    other rank does.

    - If all ranks have waited, and any has hooks, they all send stock's buckets, in rounds.
      See Note [Buckets for hooks].
    - Otherwise a rank with hooks sends the plan's buckets like the others, only later. That changes no collective.

    Ranks without hooks wait too if the last poll found hooks, or if backward has had collectives of its own. A bucket
    that one rank sent later could fall on the other side of such a collective.
"""

from .wire import Poll, Wire


class HookPoll:
    """This rank's part in the poll of Note [Hooks on some ranks]."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._ballot = wire.new_ballot(2)
        self._latest: Poll | None = None

    def goes_in_rounds(self, has_hooks: bool, backward_communicates: bool) -> bool:
        """Every rank asks this once in a backward, before it sends a gradient, and all get the same answer."""
        found_hooks_last_time = self._latest is not None and self._latest.result()[0]
        all_wait = found_hooks_last_time or backward_communicates
        self._latest = self._wire.poll(self._ballot, [has_hooks, not has_hooks])
        if not (all_wait or has_hooks):
            return False
        some_have_hooks, some_have_none = self._latest.result()
        return bool(some_have_hooks and (all_wait or not some_have_none))
